package shm

import (
	"fmt"

	"github.com/kvhaul/kvhaul/sdk"
)

const (
	// minStream is the shortest segment that is worth a non-temporal copy.
	minStream = 256
	// The processor's own prefetcher is too slow to help with short segments. So we prefetch up to prefetchBytes
	// of each segment, and copy it only lookahead segments later.
	lookahead     = 8
	prefetchBytes = 512
)

// copyPlan carries out plan. The SDK has checked it against the size that the peer's host
// announced, but src is what the peer's plugin granted, so that side is checked again.
func copyPlan(dst, src []byte, plan sdk.Plan, nonTemporal bool) error {
	var waiting [lookahead]struct{ to, from []byte }
	var next uint
	if nonTemporal {
		defer storeFence()
	}
	for s := range plan.Segments() {
		if s.Src+s.Len > len(src) {
			return fmt.Errorf("the plan reaches byte %d of a peer's arena of %d bytes", s.Src+s.Len, len(src))
		}
		to, from := dst[s.Dst:s.Dst+s.Len], src[s.Src:s.Src+s.Len]
		if nonTemporal && s.Len >= minStream {
			prefetch(&from[0], min(s.Len, prefetchBytes))
			w := &waiting[next%lookahead]
			stream(w.to, w.from)
			w.to, w.from, next = to, from, next+1
		} else {
			copy(to, from)
		}
	}
	for range lookahead {
		w := &waiting[next%lookahead]
		stream(w.to, w.from)
		next++
	}
	return nil
}
