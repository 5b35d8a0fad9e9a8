package ledger

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
)

// These test what an engine needs to move a request in parts.

func writtenAhead(key string) []consumer.Ticket {
	return []consumer.Ticket{{Address: address, Key: key}}
}

func block(number int) []core.Extent { return []core.Extent{{Blocks: []int{number}, Span: tokens(4)}} }

func TestAKeptOfferLastsUntilItsKeeperHasEnded(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Offer("keeper", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Producer.Offer(core.Anyone, "kept", "k2", block(1), producer.Options{PartOf: "keeper"}))
	require.NoError(t, w.Producer.Offer(core.Anyone, "orphan", "k3", block(2), producer.Options{PartOf: "nobody"}))
	require.NoError(t, w.Hold("h", ticket("k"), time.Hour))
	w.wait(3 * testLease)
	assert.Equal(t, []string{"orphan=lease_expired"}, w.codes(t))

	w.Cancel("h")
	w.wait(testLease + time.Second)
	assert.Equal(t, []string{"h=cancelled", "keeper=abandoned", "kept=lease_expired"}, w.codes(t))
	w.wait(2 * testLease)
	assert.Zero(t, w.Retained())
}

func TestAWatchEndsWhenTheOfferIsComplete(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Consumer.Hold(core.Anyone, "h", writtenAhead("k"), consumer.Options{Timeout: time.Hour, OfferWait: time.Minute}))
	require.NoError(t, w.Consumer.Watch(core.Anyone, "w", "h"))
	require.ErrorIs(t, w.Consumer.Watch(core.Anyone, "second", "h"), core.ErrConflict)
	require.ErrorIs(t, w.Consumer.Watch(core.Anyone, "of nothing", "x"), core.ErrConflict)
	w.wait(testLease)
	require.NoError(t, w.Producer.Offer(core.Anyone, "o", "k", block(0), producer.Options{Open: true}))
	w.wait(testLease)
	assert.Empty(t, w.codes(t))

	require.NoError(t, w.Producer.Extend(core.Anyone, "o", "", block(0), producer.Options{}))
	w.flush()
	assert.Equal(t, []string{"w="}, w.codes(t))
	require.NoError(t, w.Consumer.Watch(core.Anyone, "late", "h"))
	assert.Equal(t, []string{"late="}, w.codes(t))

	require.NoError(t, w.Pull("h", writtenAhead("k"), []int{1}, tokens(4), time.Minute))
	w.flush()
	w.finish(w.reads[0])
	assert.ElementsMatch(t, []string{"o=", "h="}, w.codes(t))
}

func TestAWatchFailsWithItsHoldButNotTheOtherWayRound(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Hold("h", writtenAhead("k"), time.Hour))
	require.NoError(t, w.Consumer.Watch(core.Anyone, "w", "h"))
	w.Cancel("w")
	assert.Equal(t, []string{"w=cancelled"}, w.codes(t))

	require.NoError(t, w.Consumer.Watch(core.Anyone, "w", "h"))
	w.wait(2 * testStall)
	assert.Equal(t, []string{"w=lease_expired", "h=lease_expired"}, w.codes(t))
	w.wait(2 * testLease)
	assert.Zero(t, w.Retained())
}

func TestAnOfferOfNothingCarriesANoteEachWay(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Producer.Offer(core.Anyone, "o", "k", nil, producer.Options{Open: true}))
	require.NoError(t, w.Consumer.Pull(core.Anyone, "p", ticket("k"), nil, consumer.Options{Note: "question"}))
	w.flush()
	require.NoError(t, w.Producer.Extend(core.Anyone, "o", "", nil, producer.Options{Note: "answer"}))
	w.flush()
	assert.Equal(t, []string{"question", "answer"}, []string{w.events()[0].Note, w.events()[1].Note})
	assert.Equal(t, []string{"o=", "p="}, w.codes(t))

	require.NoError(t, w.Hold("h", writtenAhead("k2"), time.Hour))
	assert.ErrorIs(t, w.Consumer.Pull(core.Anyone, "h", writtenAhead("k2"), nil, consumer.Options{Note: "late"}), core.ErrInvalid)
}

func TestTheDefaultDeadlineOfAPullThatMayWaitRunsFromItsOffer(t *testing.T) {
	w := newLoopback(t, 4)
	w.ignoreDials, w.Config.Pull = true, testStall/2
	require.NoError(t, w.Consumer.Pull(core.Anyone, "p", writtenAhead("k"), block(1), consumer.Options{OfferWait: 5 * time.Minute}))
	w.wait(2 * time.Minute)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	w.wait(testStall / 4)
	assert.Empty(t, w.codes(t))
	w.wait(testStall / 2)
	assert.Equal(t, []string{"p=timeout", "o=abandoned"}, w.codes(t))
}

func TestAClaimWaitsForAsLongAsItAsksButAnAbandonDoesNot(t *testing.T) {
	w := newLoopback(t, 4)
	for _, id := range []string{"waits", "leaves"} {
		require.NoError(t, w.Consumer.Hold(core.Anyone, id, writtenAhead(id), consumer.Options{Timeout: time.Hour, OfferWait: time.Hour}))
	}
	w.flush()
	w.Cancel("leaves")
	w.wait(25 * time.Minute)
	assert.Equal(t, []string{"leaves=cancelled"}, w.codes(t))
	assert.Equal(t, 2, w.Producer.Retained(), "one key, and one claim for it")
}

func TestFirstBlockLeavesOutOnlyBlocksThatHoldNoToken(t *testing.T) {
	w := newLoopback(t, 4)
	from := func(first, block int) []core.Extent {
		return []core.Extent{{Blocks: []int{block}, FirstBlock: first, Span: layout.Span{Skip: 401, End: 404}}}
	}
	require.ErrorIs(t, w.Producer.Offer(core.Anyone, "o", "k", from(101, 0), producer.Options{}), core.ErrInvalid)
	require.NoError(t, w.Producer.Offer(core.Anyone, "o", "k", from(100, 0), producer.Options{}))
	require.ErrorIs(t, w.Consumer.Pull(core.Anyone, "p", ticket("k"), from(101, 1), consumer.Options{}), core.ErrInvalid)
	require.NoError(t, w.Consumer.Pull(core.Anyone, "p", ticket("k"), from(100, 1), consumer.Options{}))
	w.flush()
	w.finish(w.reads[0])
	assert.Equal(t, []string{"o=", "p="}, w.codes(t))
}

func TestADrainLetsInOnlyThePartsOfLiveRequests(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Hold("h", ticket("k"), time.Hour))
	w.BeginClosing()
	part := func(name string) []error {
		return []error{
			w.Producer.Offer(core.Anyone, "o"+name, name, block(1), producer.Options{PartOf: "o"}),
			w.Consumer.Hold(core.Anyone, "h"+name, ticket(name), consumer.Options{PartOf: "h"}),
		}
	}
	require.NoError(t, errors.Join(append(part("first"), w.Consumer.Watch(core.Anyone, "w", "hfirst"))...))
	w.Cancel("o")
	w.Cancel("h")
	for _, err := range part("second") {
		assert.ErrorIs(t, err, core.ErrShutdown)
	}
}

func TestNoPartIsLetInWhileAnAbortedPullStops(t *testing.T) {
	w := newLoopback(t, 4)
	require.NoError(t, w.Offer("o", "k", []int{0}, tokens(4)))
	require.NoError(t, w.Pull("p", ticket("k"), []int{1}, tokens(4), time.Hour))
	w.flush()
	require.Len(t, w.reads, 1)
	w.BeginClosing()
	w.Book.AbortAll()
	assert.ErrorIs(t, w.Consumer.Hold(core.Anyone, "h", ticket("other"), consumer.Options{PartOf: "p"}), core.ErrShutdown)
}
