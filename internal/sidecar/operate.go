package sidecar

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// The calls in this file are an operator's. Each runs to its end even if its caller has gone.

// Reread returns a sidecar's config as it is now.
type Reread func() (host.Config, error)

// A reloader applies the config to a running host.
type reloader struct {
	host    *host.Host
	started host.Config
	reread  Reread
	mu      sync.Mutex             // so that the last to read the file is the last to apply it
	refusal atomic.Pointer[string] // of the last reload, if it was refused
}

func (r *reloader) reload() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	config, err := r.reread()
	if err == nil {
		err = checkFixed(r.started, config)
	}
	if err == nil {
		err = r.host.Reload(context.Background(), config)
	}
	log := r.started.Logger
	if err != nil {
		r.refusal.Store(new(safelog.Text(err.Error())))
		log.Error("the reload was refused, and the config in force stays", "error", safelog.Text(err.Error()))
		return err
	}
	r.refusal.Store(nil)
	log.SetLevel(hclog.LevelFromString(config.Log.Level))
	log.Info("the config has been reloaded")
	return nil
}

// checkFixed refuses changes to what the sidecar set up around its host.
func checkFixed(was, is host.Config) (err error) {
	for _, k := range [][3]string{{"socket", was.Socket, is.Socket}, {"metrics", was.Metrics, is.Metrics}, {"log.format", was.Log.Format, is.Log.Format}} {
		if k[1] != k[2] {
			err = errors.Join(err, &host.ConfigError{Key: k[0], Message: fmt.Sprintf("is %q, and was %q: that takes a restart", k[2], k[1])})
		}
	}
	return err
}

func (r *reloader) metric() prometheus.Collector {
	opts := prometheus.GaugeOpts{Name: "kvhaul_reload_refused", Help: "1 if the last reload was refused."}
	return prometheus.NewGaugeFunc(opts, func() float64 {
		if r.refusal.Load() != nil {
			return 1
		}
		return 0
	})
}

func (s *handler) reload(caller *host.Host, r *http.Request) (any, error) {
	if err := s.reloader.reload(); err != nil {
		return nil, operatorsMistake(err)
	}
	return s.status(caller, r)
}

func (s *handler) restartTransport(caller *host.Host, r *http.Request) (any, error) {
	_, name := routeOf(r.URL.Path)
	if err := caller.RestartTransport(context.Background(), name); err != nil {
		s.reloader.started.Logger.Error("a plugin's restart was refused", "error", safelog.Text(err.Error()))
		return nil, operatorsMistake(err)
	}
	return nil, nil
}

// operatorsMistake makes a config or a plugin that is wrong the caller's fault, and not the sidecar's.
func operatorsMistake(err error) error {
	if errors.Is(err, host.ErrShutdown) {
		return err
	}
	return invalidf("%v", err)
}

func (s *handler) drain(caller *host.Host, r *http.Request) (any, error) {
	draining := r.Method == http.MethodPost
	if err := caller.SetDraining(draining); err != nil {
		return nil, err
	}
	s.reloader.started.Logger.Info(map[bool]string{true: "drained: new requests are refused", false: "new requests are taken again"}[draining])
	return nil, nil
}
