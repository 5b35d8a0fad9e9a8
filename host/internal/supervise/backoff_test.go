package supervise

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestBackoffGrowsToItsCapAndForgivesOnlyAStableLife(t *testing.T) {
	b := backoff{first: 1, limit: 5, stable: 100}
	var pauses []time.Duration
	for _, uptime := range []time.Duration{0, 0, 99, 0, 0, 0, 100, 0} {
		b.ran(uptime)
		pauses = append(pauses, b.next())
	}
	assert.Equal(t, []time.Duration{0, 1, 2, 4, 5, 5, 0, 1}, pauses)
}
