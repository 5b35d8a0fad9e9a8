package chaos

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// In these faults one consumer's path for payload is broken, while its side channel works.

// isolatedPlugin runs a plugin in a network of its own, where every connection is refused.
const isolatedPlugin = `#!/bin/sh
exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$KVHAUL_CHAOS_PLUGIN"'
`

// firewallConsumer has a consumer fail and complain several times over. No producer may restart its plugin.
func firewallConsumer(s *injection) error {
	isolated := s.Transport
	isolated.Path, isolated.SHA256 = filepath.Join(s.dir, "isolated-plugin"), ""
	isolated.Env = map[string]string{"KVHAUL_CHAOS_PLUGIN": s.Transport.Path}
	maps.Copy(isolated.Env, s.Transport.Env)
	if err := os.WriteFile(isolated.Path, []byte(isolatedPlugin), 0o700); err != nil {
		return err
	}
	trial := exec.Command(isolated.Path)
	trial.Env = append(os.Environ(), "KVHAUL_CHAOS_PLUGIN=true")
	if out, err := trial.CombinedOutput(); err != nil {
		return cannot{fmt.Errorf("it takes unshare, ip and user namespaces: %w: %.200q", err, out)}
	}

	sound := s.consumer.config
	config := sound
	config.Transports = []host.Transport{isolated}
	if err := s.changed(s.reconfigure(s.consumer, config), s.consumer); err != nil {
		return err
	}
	for range 8 {
		s.requestOnce()
	}
	if !procfs.Runs(s.producer.plugin.Pid) {
		s.brokePromise("%s lost its plugin while only %s could not reach it", s.producer.name(), s.consumer.name())
	}
	return s.changed(s.reconfigure(s.consumer, sound), s.consumer)
}

// chokeTransport has a consumer prefer a twin of the transport that connects and carries no payload. That may
// cost the first request, but not the second.
func chokeTransport(s *injection) error {
	if ports, err := rig.Ports(s.producer.plugin); len(ports) == 0 {
		return cannot{errors.Join(errors.New("the plugin listens on no TCP port"), err)}
	}
	consumer, producer := s.consumer.config, s.producer.config
	if err := s.changed(s.reconfigure(s.producer, s.withTwin(producer))); err != nil {
		return err
	}
	ctx, cancel := s.waitContext()
	defer cancel()
	twin, err := s.producer.incarnation.Load().Plugin(ctx, 0) // it is the first
	if err != nil {
		return err
	}
	if err := errors.Join(rig.Choke(twin), twin.Release()); err != nil {
		return cmp.Or[error](s.reconfigure(s.producer, producer), cannot{err})
	}
	if err := s.reconfigure(s.consumer, s.withTwin(consumer)); err != nil {
		return err
	}
	if s.requestOnce(); !s.requestOnce() {
		s.brokePromise("a second pull by %s failed for a transport that carries nothing, although another works", s.consumer.name())
	}
	return errors.Join(s.reconfigure(s.consumer, consumer), s.reconfigure(s.producer, producer))
}

// requestOnce makes a request along the victim's route, and reports whether it ended ok.
func (s *injection) requestOnce() bool {
	q := s.newRequest(s.route, 0, victimTokens/8)
	if q == nil {
		return false
	}
	s.submit(q)
	return q.wait()
}

// brokePromise counts a needless failure, unless the machine has paused since the fault began.
func (s *injection) brokePromise(format string, args ...any) {
	s.classifier.failed(failure{span: span{s.injectedAt, time.Now()}, what: fmt.Sprintf(format, args...)})
}
