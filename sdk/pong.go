package sdk

import (
	"cmp"
	"runtime"
	"runtime/debug"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/proofs"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// pong says how the reads and the transport are doing.
func (s *session) pong(ping *pluginpb.Ping) *pluginpb.Pong {
	pong := &pluginpb.Pong{Seq: ping.Seq, Detail: s.describe(), Usage: s.usage(ping.Inspect)}
	for id, conn := range s.connections {
		if conn.moved.Swap(false) {
			pong.Moved = append(pong.Moved, id)
		}
	}
	for _, r := range s.reads.Range {
		if r := r.(*read); r.landed.Load() > 0 {
			pong.Landed = append(pong.Landed, &pluginpb.Landed{Id: r.id, Bytes: uint64(r.landed.Load())})
		}
	}
	if c, ok := s.transport.(Counter); ok {
		pong.Counters = map[string]uint64{}
		for name, count := range c.Counters() {
			pong.Counters[safelog.Text(name)] = count // gRPC would end the session over a name that is not UTF-8
		}
	}
	if h, ok := s.transport.(HealthChecker); ok {
		if err := h.Health(); err != nil {
			pong.Unhealthy = cmp.Or(safelog.Text(err.Error()), "it gives no reason")
		}
	}
	return pong
}

func (s *session) describe() string {
	if d, ok := s.transport.(Describer); ok {
		return safelog.Text(d.Describe())
	}
	return ""
}

func (s *session) usage(inspect pluginpb.Ping_Inspect) *pluginpb.Usage {
	if inspect == pluginpb.Ping_INSPECT_UNSPECIFIED {
		return nil
	}
	u := &pluginpb.Usage{Tasks: uint64(runtime.NumGoroutine()), Connections: uint64(s.unclosed.Load()), Proofs: proofs.Answered.Load()}
	if inspect == pluginpb.Ping_INSPECT_COLLECT {
		runtime.GC() // a sync.Pool empties only in the second collection
		debug.FreeOSMemory()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		u.HeapBytes = stats.HeapAlloc
	}
	return u
}
