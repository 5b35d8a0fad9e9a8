package sidecar

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// A backlog is a sidecar whose engine makes pulls that fail, and reads no events.
type backlog struct {
	*node
	blocks []int
	made   int
}

func newBacklog(t testing.TB, blocks int) *backlog {
	const first = 100_000 // six digits each
	b := &backlog{node: start(t, object{
		"transports": []object{{"name": "shm"}},
		"cache":      object{"dtype": "uint8", "layers": 1, "mla": true, "kv_heads": 1, "head_size": 1, "block_size": 1, "blocks": first + blocks},
	})}
	for i := range blocks {
		b.blocks = append(b.blocks, first+i)
	}
	return b
}

// add makes a pull that fails at once, since it has the same ticket twice.
func (b *backlog) add() error {
	ticket := api.Ticket{Address: b.Address, Key: fmt.Sprintf("%032x", b.made), Incarnation: b.Incarnation()}
	err := b.Pull(b.t.Context(), api.Pull{ID: fmt.Sprint(b.made), Tickets: []api.Ticket{ticket, ticket}, Blocks: b.blocks})
	if err == nil {
		b.made++
	}
	return err
}

// read takes one answer's events, checks them, and returns the size of that answer.
func (b *backlog) read() int {
	events, err := b.Events(b.t.Context(), b.seq, time.Minute)
	require.NoError(b.t, err)
	require.NotEmpty(b.t, events)
	for _, e := range events {
		require.Equal(b.t, fmt.Sprint(b.seq), e.ID)
		require.Len(b.t, e.InvalidBlocks, len(b.blocks))
		b.seq++
	}
	answer, err := json.Marshal(api.Events{Events: events})
	require.NoError(b.t, err)
	return len(answer)
}

func TestUnreadEventsComeInPages(t *testing.T) {
	t.Parallel()
	b := newBacklog(t, 200_000)
	for range 13 { // 17 MiB of block numbers
		require.NoError(t, b.add())
	}
	for b.seq < 13 {
		assert.LessOrEqual(t, b.read(), 16<<20)
	}
}

// BenchmarkUnreadEvents fails 2,000 pulls of 8,000 blocks, and only then reads their events.
func BenchmarkUnreadEvents(b *testing.B) {
	for b.Loop() {
		engine := newBacklog(b, 8000)
		for range 2000 {
			require.NoError(b, engine.add())
		}
		largest := 0
		for engine.seq < 2000 {
			largest = max(largest, engine.read())
		}
		b.ReportMetric(statusMiB(b, engine.Process.Pid, "VmHWM"), "MiB-peak")
		b.ReportMetric(float64(largest)/(1<<20), "MiB/answer")
	}
}
