// Package metrics is what a host counts. No label takes its value from a request or a peer.
package metrics

import (
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A State is what the gauges show.
type State struct {
	Live       core.Live
	Transports []plugins.Status
	Peers      int
	Draining   bool
}

// Metrics is a Prometheus collector for one host.
type Metrics struct {
	Fences, Crashes, FailedStarts, Fallbacks, Bypassed *prometheus.CounterVec // by transport
	Late                                               prometheus.Counter

	requests, bytes *prometheus.CounterVec
	transfer        *prometheus.HistogramVec
	queue           prometheus.Histogram
	expired, served prometheus.Counter
	all             []prometheus.Collector

	own      *prometheus.CounterVec
	mu       sync.Mutex
	ownNames map[string]map[string]bool // by transport

	state func() State
}

var (
	liveDesc     = prometheus.NewDesc("kvhaul_live_requests", "Requests that have not ended.", []string{"op"}, nil)
	peersDesc    = prometheus.NewDesc("kvhaul_peers", "Producers that this host has a link to.", nil, nil)
	drainingDesc = prometheus.NewDesc("kvhaul_draining", "1 while the host refuses new requests.", nil, nil)
	readyDesc    = prometheus.NewDesc("kvhaul_plugin_ready", "1 while the transport's plugin is ready.", []string{"transport"}, nil)
	restartsDesc = prometheus.NewDesc("kvhaul_plugin_restarts_total", "Successful starts of a plugin after its first.", []string{"transport"}, nil)
)

// New returns the metrics of a host. It calls state at each scrape.
func New(state func() State) *Metrics {
	byTransport := func(name, help string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"transport"})
	}
	seconds := prometheus.ExponentialBuckets(0.0001, 3, 13)
	m := &Metrics{
		state:        state,
		Fences:       byTransport("kvhaul_fences_total", "Plugins that the host killed, as unresponsive or unhealthy or to stop a read."),
		Crashes:      byTransport("kvhaul_plugin_crashes_total", "Plugins that died, or were killed as unresponsive or unhealthy."),
		Bypassed:     byTransport("kvhaul_bypassed_reads_total", "Reads that went round this transport, although it is preferred and ought to work."),
		FailedStarts: byTransport("kvhaul_plugin_failed_starts_total", "Starts of a plugin that failed."),
		Fallbacks:    byTransport("kvhaul_fallbacks_total", "Times that a peer was given this transport in place of a preferred one that ought to work."),
		bytes:        byTransport("kvhaul_pulled_bytes_total", "Bytes written by pulls that ended ok."),
		Late: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kvhaul_late_completions_total", Help: "Completions that were dropped because their request had ended or moved on."}),
		expired: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kvhaul_leases_expired_total", Help: "Offers whose lease ran out."}),
		served: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "kvhaul_served_bytes_total", Help: "Bytes of offers that consumers have read and confirmed."}),
		ownNames: map[string]map[string]bool{},
		own: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kvhaul_plugin_counter_total", Help: "What a plugin counts itself."}, []string{"transport", "name"}),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "kvhaul_requests_total", Help: "Requests that have ended."}, []string{"op", "status", "code"}),
		transfer: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "kvhaul_transfer_seconds", Help: "From a pull's first read to its ending ok.", Buckets: seconds}, []string{"transport"}),
		queue: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name: "kvhaul_queue_seconds", Help: "From the call of a pull that ended ok to its first read.", Buckets: seconds}),
	}
	// The series of offers and pulls start at 0, or Prometheus would not see its first event as an increase.
	for _, op := range []string{"offer", "pull"} {
		m.requests.WithLabelValues(op, "ok", "")
		for _, code := range core.Codes(op) {
			m.requests.WithLabelValues(op, "failed", code)
		}
	}
	m.all = []prometheus.Collector{
		m.Fences, m.Crashes, m.FailedStarts, m.Fallbacks, m.Bypassed, m.Late, m.requests, m.bytes, m.served, m.transfer, m.queue, m.expired, m.own,
	}
	return m
}

// AddTransport starts a transport's series at 0, unless it has them.
func (m *Metrics) AddTransport(name string) {
	for _, v := range []*prometheus.CounterVec{m.Fences, m.Crashes, m.FailedStarts, m.Fallbacks, m.Bypassed, m.bytes} {
		v.WithLabelValues(name)
	}
	m.transfer.WithLabelValues(name)
}

// maxOwnName is the longest name of a plugin's counter.
const maxOwnName = 128

// AddOwn adds to a counter that a plugin reports. It ignores a name that is too long, and new names once the
// plugin has used up its number.
func (m *Metrics) AddOwn(transport, name string, more uint64) (added bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ownNames[transport] == nil {
		m.ownNames[transport] = map[string]bool{}
	}
	names := m.ownNames[transport]
	if len(name) > maxOwnName || !names[name] && len(names) >= pluginpb.MaxCounters {
		return false
	}
	names[name] = true
	m.own.WithLabelValues(transport, name).Add(float64(more))
	return true
}

// Ended counts an event.
func (m *Metrics) Ended(e core.Event) {
	m.served.Add(float64(e.Served))
	if e.Code != "" {
		m.requests.WithLabelValues(e.Op, "failed", e.Code).Inc()
		if e.Op == "offer" && e.Code == core.LeaseExpired {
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
		m.transfer.WithLabelValues(transport).Observe((e.Times.Read + e.Times.Confirm).Seconds())
		m.queue.Observe(e.Times.Wait.Seconds())
	}
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(ch chan<- *prometheus.Desc) {
	for _, c := range m.all {
		c.Describe(ch)
	}
	for _, d := range []*prometheus.Desc{liveDesc, peersDesc, drainingDesc, readyDesc, restartsDesc} {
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
	flag := map[bool]int{true: 1}
	gauge(drainingDesc, flag[s.Draining])
	for _, t := range s.Transports {
		gauge(readyDesc, flag[t.State == "ready"], t.Name)
		ch <- prometheus.MustNewConstMetric(restartsDesc, prometheus.CounterValue, float64(t.Restarts), t.Name)
	}
}
