package chaos

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strconv"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// These are an operator's changes and no faults: none of them may fail a request.

func (c *campaign) reconfigure(n *node, config host.Config) error {
	ctx, cancel := c.waitContext()
	defer cancel()
	if err := n.incarnation.Load().Reconfigure(ctx, config); err != nil {
		return fmt.Errorf("reloading %s: %w", n.name(), err)
	}
	n.config = config
	return nil
}

// changed lets the victim's read go on, and notes the plugins that have been replaced on purpose.
func (s *injection) changed(err error, nodes ...*node) error {
	rig.Thaw(s.consumer.plugin)
	for _, n := range nodes {
		if err == nil {
			_, err = s.findPlugin(n, 0)
		}
	}
	return err
}

// reload changes, in turn, what makes new links to producers, new links of every kind, and a new plugin.
func reload(s *injection) error {
	config := s.target.config
	switch s.target.reloads++; s.target.reloads % 3 {
	case 0:
		config.AllowedNetworks = []string{"127.0.0.0/8", fmt.Sprintf("192.0.2.%d/32", s.target.reloads%256)}
	case 1:
		config.Timeouts.Lease ^= 1 << 20 // a millisecond more or less
	case 2:
		t := s.Transport
		t.Env = map[string]string{"KVHAUL_CHAOS_RELOAD": strconv.Itoa(s.target.reloads)}
		maps.Copy(t.Env, s.Transport.Env)
		config.Transports = []host.Transport{t}
	}
	return s.changed(s.reconfigure(s.target, config), s.target)
}

func refusedReload(s *injection) error {
	config := s.target.config
	config.Transports = []host.Transport{{Name: "missing", Path: filepath.Join(s.dir, "missing")}}
	if err := s.reconfigure(s.target, config); api.Code(err) != api.Invalid {
		return errors.Join(fmt.Errorf("%s did not refuse a config whose plugin is missing", s.target.name()), err)
	}
	return nil
}

func restartPlugin(s *injection) error {
	ctx, cancel := s.waitContext()
	defer cancel()
	return s.changed(s.target.incarnation.Load().RestartTransport(ctx, s.Transport.Name), s.target)
}

// switchTransport moves a consumer to a twin of the transport under another name, and back. Each side
// drops the twin while it may be in use.
func switchTransport(s *injection) error {
	consumer, producer := s.consumer.config, s.producer.config
	if err := errors.Join(s.reconfigure(s.producer, s.withTwin(producer)), s.changed(s.reconfigure(s.consumer, s.withTwin(consumer)))); err != nil {
		return err
	}
	if q := s.newRequest(s.route, 0, victimTokens/4); q != nil {
		s.submit(q)
		s.bystanders = append(s.bystanders, q)
	}
	return errors.Join(s.reconfigure(s.producer, producer), s.reconfigure(s.consumer, consumer))
}

// withTwin returns a config that prefers a twin of the transport.
func (c *campaign) withTwin(config host.Config) host.Config {
	twin := c.Transport
	twin.Name, twin.Env = "twin", map[string]string{"GODEBUG": "multipathtcp=0"} // see rig.Choke
	maps.Copy(twin.Env, c.Transport.Env)
	config.Transports = []host.Transport{twin, config.Transports[0]}
	return config
}

// rotateSecret takes every host through the three steps of a rotation.
func rotateSecret(s *injection) error {
	old := s.target.config.SecretFile
	fresh, err := s.newSecret()
	if err != nil {
		return err
	}
	for _, files := range [][]string{{old, fresh}, {fresh, old}, {fresh}} {
		for _, n := range s.nodes {
			config := n.config
			config.SecretFile, config.OtherSecretFiles = files[0], files[1:]
			if err := s.reconfigure(n, config); err != nil {
				return err
			}
		}
	}
	return s.changed(os.Remove(old), s.nodes...)
}

func (c *campaign) newSecret() (path string, err error) {
	path = filepath.Join(c.dir, "secret-"+rand.Text())
	return path, os.WriteFile(path, []byte(rand.Text()), 0o600)
}
