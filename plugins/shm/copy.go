package shm

import (
	"fmt"

	"github.com/kvhaul/kvhaul/sdk"
)

// minStream is the shortest segment that is worth a non-temporal copy. It is no less than the
// bytes that prefetch loads.
const minStream = 256

// copyPlan carries out plan. The SDK has checked it against the size that the peer's host
// announced, but src is what the peer's plugin granted, so that side is checked again.
func copyPlan(dst, src []byte, plan sdk.Plan, nonTemporal bool) error {
	// Each non-temporal copy is delayed by one segment, so that the next is prefetched meanwhile.
	var waiting struct{ to, from []byte }
	if nonTemporal {
		defer storeFence()
	}
	for s := range plan.Segments() {
		if s.Src+s.Len > len(src) {
			return fmt.Errorf("the plan reaches byte %d of a peer's arena of %d bytes", s.Src+s.Len, len(src))
		}
		to, from := dst[s.Dst:s.Dst+s.Len], src[s.Src:s.Src+s.Len]
		if nonTemporal && s.Len >= minStream {
			prefetch(&from[0])
			stream(waiting.to, waiting.from)
			waiting.to, waiting.from = to, from
		} else {
			copy(to, from)
		}
	}
	stream(waiting.to, waiting.from)
	return nil
}
