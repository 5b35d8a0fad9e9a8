package sidecar

import (
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/kvhaul/kvhaul/host"
)

const maxScrapes = 8

// A monitor serves metrics and probes. It is up before the host, since a large arena takes
// long enough to allocate for a liveness probe to give up.
type monitor struct {
	*http.ServeMux
	registry *prometheus.Registry
	host     atomic.Pointer[host.Host] // nil while the sidecar starts
}

func newMonitor() *monitor {
	m := &monitor{ServeMux: http.NewServeMux(), registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	m.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	m.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		m.notReadyReason() // a host that is stuck gives no status, and the probe times out
		fmt.Fprintln(w, "ok")
	})
	m.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if why := m.notReadyReason(); why != "" {
			http.Error(w, why, http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return m
}

func (m *monitor) watch(h *host.Host) error {
	m.host.Store(h)
	return m.registry.Register(h.Metrics())
}

// notReadyReason returns why new requests should go elsewhere, or "".
func (m *monitor) notReadyReason() string {
	h := m.host.Load()
	if h == nil {
		return "starting"
	}
	status := h.Status()
	switch {
	case status.Draining:
		return "draining"
	case !slices.ContainsFunc(status.Transports, func(t host.TransportStatus) bool { return t.State == "ready" }):
		return "no transport is ready"
	}
	return ""
}
