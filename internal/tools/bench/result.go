package bench

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// A Report is what `kvhaul bench --json` prints.
type Report struct {
	Machine  Machine  `json:"machine"`
	Workload Workload `json:"workload"`
	Results  []Result `json:"results"`
}

// A Workload repeats the options that the results depend on.
type Workload struct {
	Model       string `json:"model"`
	TP          int    `json:"tp"`
	Producer    Side   `json:"producer"`
	Consumer    Side   `json:"consumer"`
	Tokens      int    `json:"tokens,omitempty"`
	Trace       string `json:"trace,omitempty"`
	Concurrency int    `json:"concurrency"`
	Peers       int    `json:"peers"`
	Checksum    bool   `json:"checksum"`
}

// A Result is one transport's figures. Rates are in 10^9 bytes a second.
type Result struct {
	Transport string `json:"transport"`
	// Detail is the plugin's own status line.
	Detail    string `json:"detail"`
	HugePages bool   `json:"huge_pages"`
	Requests  int    `json:"requests"`
	Bytes     int    `json:"bytes"`
	// Seconds is the time that pulls were running, and GBps the rate of the median round.
	Seconds float64 `json:"seconds"`
	GBps    float64 `json:"gbps"`

	// Limits has the rate of each bare method, in pieces of LimitPiece bytes. Limit names the fastest.
	Limits     map[string]float64 `json:"limits"`
	Limit      string             `json:"limit"`
	LimitPiece int                `json:"limit_piece_bytes"`
	LimitGBps  float64            `json:"limit_gbps"`
	// RoundTrip is the median time of an empty gRPC call from the consumer to the producer.
	RoundTrip float64 `json:"grpc_round_trip_ms"`

	// A request's time runs from the Pull call to its event, and is summed over its parts.
	P50 float64 `json:"p50_ms"`
	P99 float64 `json:"p99_ms"`
	// One-block pulls beside the others.
	SmallPulls int     `json:"small_pulls,omitempty"`
	SmallP50   float64 `json:"small_p50_ms,omitempty"`
	SmallP99   float64 `json:"small_p99_ms,omitempty"`
	// The first pull after all plugins were killed and replaced, and the same pull repeated.
	RestartP50 float64 `json:"restart_p50_ms,omitempty"`
	WarmP50    float64 `json:"warm_p50_ms,omitempty"`

	// CPUPerGB counts both sides and their plugins. PluginMiB is the largest plugin, less the arenas.
	CPUPerGB  float64 `json:"cpu_seconds_per_gb"`
	PluginMiB float64 `json:"plugin_mib"`
	Verified  bool    `json:"verified"`
}

// A sample is some bytes and the time that they took.
type sample struct {
	bytes int
	took  time.Duration
}

func (s sample) gbps() float64 { return float64(s.bytes) / float64(max(s.took, 1)) }

func total(samples []sample) (sum sample) {
	for _, s := range samples {
		sum = sample{sum.bytes + s.bytes, sum.took + s.took}
	}
	return sum
}

// medianRate returns the rate that half of all bytes reached, so a small round counts for little.
func medianRate(samples []sample) float64 {
	left := total(samples).bytes / 2
	for _, s := range slices.SortedFunc(slices.Values(samples), func(a, b sample) int { return cmp.Compare(a.gbps(), b.gbps()) }) {
		if left -= s.bytes; left <= 0 && s.bytes > 0 {
			return s.gbps()
		}
	}
	return 0
}

// percentile returns milliseconds, by nearest rank.
func percentile(times []time.Duration, percent float64) float64 {
	if len(times) == 0 {
		return 0
	}
	rank := int(math.Ceil(percent / 100 * float64(len(times))))
	return float64(slices.Sorted(slices.Values(times))[rank-1]) / float64(time.Millisecond)
}
