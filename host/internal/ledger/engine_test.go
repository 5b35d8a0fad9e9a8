package ledger

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

func TestTheBlocksThatUnreadEventsListAreBounded(t *testing.T) {
	const each = 1 << 18
	w := newLoopback(t, each)
	blocks := make([]int, each)
	for i := range blocks {
		blocks[i] = i
	}
	failPull := func(id int) error {
		defer w.Cancel(fmt.Sprint(id))
		return w.Pull(fmt.Sprint(id), ticket("k"), blocks, tokens(4*each), time.Minute)
	}
	for id := range (1<<24)/each + 1 {
		require.NoError(t, failPull(id))
	}
	assert.ErrorIs(t, failPull(-1), core.ErrBusy)
	require.NoError(t, w.Acknowledge(1))
	assert.NoError(t, failPull(-1))
}

func TestNoEngineIsLetInWhileAPluginMayWriteForEver(t *testing.T) {
	w := newLoopback(t, 2)
	w.start(t)
	engine, err := w.Book.Attach("next")
	require.NoError(t, err)
	w.wait(2 * plugins.CancelGrace)
	fenced, err := w.Book.Fenced()
	require.NoError(t, err)
	require.False(t, fenced)

	w.Plugins.Down(0, "died", true)
	_, err = w.Book.Fenced()
	assert.ErrorIs(t, err, core.ErrConflict)

	w.Book.Detach(engine)
	require.NoError(t, w.Offer("later", "k2", []int{0}, tokens(4)))
	_, err = w.Book.Attach("another")
	assert.ErrorIs(t, err, core.ErrConflict)
	assert.Equal(t, []core.Description{{ID: "later", Op: "offer", Phase: "offered"}}, w.Book.Requests(), "a refusal changes nothing")
}

func TestADeadEnginesPullIsListedForAsLongAsItCanWrite(t *testing.T) {
	w := newLoopback(t, 2)
	engine, err := w.Book.Attach("first")
	require.NoError(t, err)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Consumer.Pull(engine, "p", ticket("k"), []core.Extent{{Blocks: []int{1}, ToOfferEnd: true}}, consumer.Options{Timeout: time.Minute}))
	w.flush()
	w.Book.Detach(engine)
	w.flush()
	assert.Equal(t, []core.Description{{ID: "p", Op: "pull", Phase: "stopping", Peers: []string{address}, Transport: "t", TotalBytes: 64}}, w.Book.Requests())
	w.finish(w.reads[0])
	assert.Empty(t, w.Book.Requests())
}

func TestAnAbandonNeverEndsALaterOfferWithTheSameKey(t *testing.T) {
	// Each letter is a step: offer, cancel the offer, hold, cancel the hold.
	for _, steps := range []string{"OHohO", "OHoOh", "OoHhO"} {
		w := newLoopback(t, 2)
		early := []consumer.Ticket{{Address: address, Key: "k"}}
		for _, step := range steps {
			switch step {
			case 'O':
				require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
			case 'H':
				require.NoError(t, w.Hold("h", early, time.Minute))
			case 'o', 'h':
				w.Cancel(string(step))
			}
			w.flush()
			w.codes(t)
		}
		require.NoError(t, w.Pull("p", early, []int{1}, tokens(4), time.Minute))
		w.flush()
		require.Len(t, w.reads, 1, steps)
		w.finish(w.reads[0])
		assert.Equal(t, []string{"o=", "p="}, w.codes(t), steps)
		w.wait(2 * testLease)
		assert.Zero(t, w.Retained(), steps)
	}
}

func TestAPeerOfAnotherProtocolIsIncompatibleBothWays(t *testing.T) {
	for says, number := range map[string]uint32{
		"speaks protocol 1, and this host protocol 2": 0,
		"speaks protocol 3, and this host protocol 2": 3,
	} {
		w := newLoopback(t, 2)
		theirs := w.Config.Hello()
		theirs.Protocol = number
		w.tamper = func(m *peerpb.Reply) {
			if welcome := m.GetWelcome(); welcome != nil {
				welcome.Hello = theirs
			}
		}
		w.start(t)
		assert.Contains(t, w.events()[0].Cause, says)
		assert.Equal(t, []string{"p=incompatible", "o=abandoned"}, w.codes(t))

		// As a producer, it grants such a consumer nothing, whatever that makes of the welcome.
		const link = 1 << 32
		require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
		w.tamper = func(m *peerpb.Reply) { w.replies = append(w.replies, m) }
		w.Producer.Connected(link)
		w.Producer.Request(link, &peerpb.Request{Kind: &peerpb.Request_Hello{Hello: theirs}})
		w.Producer.Request(link, &peerpb.Request{Kind: &peerpb.Request_Claim{Claim: &peerpb.Claim{Ref: &peerpb.Ref{Key: "k", Claim: 1}}}})
		require.Len(t, w.replies, 2)
		assert.Equal(t, peerpb.Claimed_VERDICT_MISSING, w.replies[1].GetClaimed().Verdict)
	}
}
