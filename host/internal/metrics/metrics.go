// Package metrics is what a host counts. No label takes its value from a request or a peer.
package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvhaul/kvhaul/host/internal/ledger"
)

// A State is what the gauges show.
type State struct {
	Live       ledger.Live
	Transports []ledger.TransportStatus
	Peers      int
}

// Metrics is a Prometheus collector for one host.
type Metrics struct {
	Fences, FailedStarts, Fallbacks *prometheus.CounterVec // by transport
	Late                            prometheus.Counter

	requests, bytes *prometheus.CounterVec
	transfer        *prometheus.HistogramVec
	queue           prometheus.Histogram
	expired         prometheus.Counter
	all             []prometheus.Collector

	state func() State
}

var (
	liveDesc     = prometheus.NewDesc("kvhaul_live_requests", "Requests that have not ended.", []string{"op"}, nil)
	peersDesc    = prometheus.NewDesc("kvhaul_peers", "Producers that this host has a link to.", nil, nil)
	readyDesc    = prometheus.NewDesc("kvhaul_plugin_ready", "1 while the transport's plugin is ready.", []string{"transport"}, nil)
	restartsDesc = prometheus.NewDesc("kvhaul_plugin_restarts_total", "Successful starts of a plugin after its first.", []string{"transport"}, nil)
)

// New returns the metrics of a host with these transports. It calls state at each scrape.
func New(transports []string, state func() State) *Metrics {
	byTransport := func(name, help string) *prometheus.CounterVec {
		v := prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"transport"})
		for _, t := range transports {
			v.WithLabelValues(t) // a series that starts at 0 shows its first increase
		}
		return v
	}
	seconds := prometheus.ExponentialBuckets(0.0001, 3, 13)
	m := &Metrics{
		state:        state,
		Fences:       byTransport("kvhaul_fences_total", "Plugins that the host killed, as unresponsive or to stop a read."),
		FailedStarts: byTransport("kvhaul_plugin_failed_starts_total", "Starts of a plugin that failed."),
		Fallbacks:    byTransport("kvhaul_fallbacks_total", "Times that a peer was given this transport in place of a preferred one."),
		bytes:        byTransport("kvhaul_pulled_bytes_total", "Bytes written by pulls that ended ok."),
		Late: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kvhaul_late_completions_total", Help: "Completions that were dropped because their request had ended or moved on."}),
		expired: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kvhaul_leases_expired_total", Help: "Offers whose lease ran out."}),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kvhaul_requests_total", Help: "Requests that have ended."}, []string{"op", "status", "code"}),
		transfer: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kvhaul_transfer_seconds", Help: "From a pull's first read to its ending ok.", Buckets: seconds}, []string{"transport"}),
		queue: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "kvhaul_queue_seconds", Help: "From the call of a pull that ended ok to its first read.", Buckets: seconds}),
	}
	m.requests.WithLabelValues("offer", "ok", "")
	m.requests.WithLabelValues("pull", "ok", "")
	m.all = []prometheus.Collector{m.Fences, m.FailedStarts, m.Fallbacks, m.Late, m.requests, m.bytes, m.transfer, m.queue, m.expired}
	return m
}

// Ended counts an event.
func (m *Metrics) Ended(e ledger.Event) {
	if e.Code != "" {
		m.requests.WithLabelValues(e.Op, "failed", e.Code).Inc()
		if e.Op == "offer" && e.Code == ledger.LeaseExpired {
			m.expired.Inc()
		}
		return
	}
	m.requests.WithLabelValues(e.Op, "ok", "").Inc()
	if transport := e.Transport; transport != "" {
		if strings.Contains(transport, ",") {
			transport = "mixed"
		}
		m.bytes.WithLabelValues(transport).Add(float64(e.Bytes))
		m.transfer.WithLabelValues(transport).Observe(e.Transfer.Seconds())
		m.queue.Observe(e.Queued.Seconds())
	}
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(ch chan<- *prometheus.Desc) {
	for _, c := range m.all {
		c.Describe(ch)
	}
	for _, d := range []*prometheus.Desc{liveDesc, peersDesc, readyDesc, restartsDesc} {
		ch <- d
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(ch chan<- prometheus.Metric) {
	for _, c := range m.all {
		c.Collect(ch)
	}
	gauge := func(d *prometheus.Desc, n int, labels ...string) {
		ch <- prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(n), labels...)
	}
	s := m.state()
	gauge(liveDesc, s.Live.Offers, "offer")
	gauge(liveDesc, s.Live.Holds, "hold")
	gauge(liveDesc, s.Live.Pulls, "pull")
	gauge(peersDesc, s.Peers)
	for _, t := range s.Transports {
		ready := 0
		if t.State == "ready" {
			ready = 1
		}
		gauge(readyDesc, ready, t.Name)
		ch <- prometheus.MustNewConstMetric(restartsDesc, prometheus.CounterValue, float64(t.Restarts), t.Name)
	}
}
