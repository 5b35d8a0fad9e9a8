package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

func rank(index, of int) option {
	return with(func(c *host.Config) { c.Cache.TPRank, c.Cache.TPSize = index, of })
}

// openRanks opens the hosts of an engine.
func openRanks(t *testing.T, name string, size int, options ...option) (ranks []*node) {
	for i := range size {
		ranks = append(ranks, open(t, fmt.Sprint(name, i), append(options, rank(i, size))...))
	}
	return ranks
}

// offerAll offers p on every rank.
func offerAll(ranks []*node, p prompt) (offers []*request) {
	for _, n := range ranks {
		offers = append(offers, n.offerOf(p))
	}
	return offers
}

// otherLayout has nothing in common with the default one.
var otherLayout = with(func(c *host.Config) {
	c.Cache.BlockSize, c.Cache.Order = 24, []string{"block", "kv", "layer", "head", "token"}
})

var checksum = with(func(c *host.Config) { c.Checksum = true })

type resharding struct {
	transport       string
	from, to, heads int
	mla             bool
}

func (r resharding) String() string {
	heads := fmt.Sprint(r.heads, " heads")
	if r.mla {
		heads = "MLA"
	}
	return fmt.Sprintf("%s TP %d to %d with %s", r.transport, r.from, r.to, heads)
}

func TestPullsAcrossTensorParallelSizes(t *testing.T) {
	var all []resharding
	for _, transport := range transports {
		all = append(all,
			resharding{transport, 4, 2, 8, false}, resharding{transport, 2, 4, 8, false}, resharding{transport, 3, 2, 12, false},
			resharding{transport, 4, 1, 2, false}, resharding{transport, 4, 2, 1, true}, resharding{transport, 2, 3, 1, true})
	}
	each(t, all, func(t *testing.T, r resharding) {
		model := with(func(c *host.Config) { c.Cache.KVHeads, c.Cache.MLA = r.heads, r.mla })
		producers := openRanks(t, "producer", r.from, on(r.transport), model)
		consumers := openRanks(t, "consumer", r.to, on(r.transport), model, otherLayout, checksum)

		// Nothing skipped; a cached prefix at the consumer; an offer that itself starts late.
		for _, skip := range []struct{ offered, pulled int }{{0, 0}, {0, 53}, {37, 37}, {32, 72}} {
			p := newPrompt()
			p.skip = skip.offered
			offers := offerAll(producers, p)
			p.skip = skip.pulled
			var pulls []*request
			for _, n := range consumers {
				tickets := ticketsOf(offers)
				rand.Shuffle(len(tickets), func(i, j int) { tickets[i], tickets[j] = tickets[j], tickets[i] })
				pulls = append(pulls, n.pullOf(p, tickets...))
			}
			for _, pull := range pulls {
				require.Equal(t, r.transport, pull.endsOK().event.Transport)
			}
			for _, offer := range offers {
				offer.endsOK()
			}
		}
	})
}

func TestEachSourceMayUseAnotherTransport(t *testing.T) {
	t.Parallel()
	producers := []*node{open(t, "near", rank(0, 2), on("shm")), open(t, "far", rank(1, 2), on("tcp"))}
	pull := open(t, "consumer", on("shm", "tcp")).pull(offerAll(producers, newPrompt())...)
	require.Equal(t, "shm,tcp", pull.endsOK().event.Transport)
}

func TestAReplicaThatNobodyReadsIsReleasedAtOnce(t *testing.T) {
	t.Parallel()
	mla := with(func(c *host.Config) { c.Cache.KVHeads, c.Cache.MLA = 1, true })
	consumer, faults := paused(t, "tcp", mla)
	offers := offerAll(openRanks(t, "producer", 2, mla), newPrompt())

	pull := consumer.pull(offers...).inMidRead()
	offers[1].endsOK()
	offers[0].isLive()
	faults.Set(faulty.None)
	pull.endsOK()
	offers[0].endsOK()
}

func TestAnOfferLastsUntilEveryRankHasRead(t *testing.T) {
	t.Parallel()
	offer, consumers := open(t, "producer").offer(), openRanks(t, "consumer", 2)
	consumers[0].pull(offer).endsOK()
	require.Equal(t, 1, offer.node.Status().Live.Offers)
	consumers[1].pull(offer).endsOK()
	offer.endsOK()
}

func TestTicketsThatAreNotOneWholeProducerAreIncompatible(t *testing.T) {
	t.Parallel()
	ranks, consumer := openRanks(t, "producer", 2), open(t, "consumer")
	twin, unlike := open(t, "twin", rank(0, 2)), open(t, "unlike", rank(1, 2), otherLayout)

	for cause, offerers := range map[string][]*node{
		`ranks \[1\] are missing`:                  {ranks[0]},
		`two tickets are from rank 0.*ranks \[1\]`: {ranks[0], twin},
		"mix two producers":                        {ranks[0], unlike},
	} {
		offers := offerAll(offerers, newPrompt())
		require.False(t, consumer.pull(offers...).failsAs(host.CodeIncompatible, cause).written)
		for _, offer := range offers {
			offer.failsAs(host.CodeAbandoned, "incompatible")
		}
	}
	offer := ranks[0].offer()
	consumer.pull(offer, offer).failsAs(host.CodeIncompatible, "same rank")
	offer.failsAs(host.CodeAbandoned, "incompatible")
	consumer.pull(offerAll(ranks, newPrompt())...).endsOK()
}

func TestAPullOfTokensThatWereNotOfferedIsIncompatible(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	for _, asked := range []struct{ skip, tokens int }{{39, 100}, {40, 101}} {
		p := newPrompt()
		p.skip = 40
		offer := producer.offerOf(p)
		p.skip, p.tokens = asked.skip, asked.tokens
		require.False(t, consumer.pullOf(p, offer.tickets...).failsAs(host.CodeIncompatible, "offers 40 to 100").written)
		offer.failsAs(host.CodeAbandoned, "incompatible")
	}
}

func TestOneRanksDeathFailsThePullOnceAndReleasesTheOthers(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		ranks := []*node{open(t, "healthy", on(transport), rank(0, 2)), spawn(t, "victim", on(transport), rank(1, 2))}
		consumer, faults := paused(t, transport)
		offers := offerAll(ranks, newPrompt())
		pull := consumer.pull(offers...).inMidRead()

		ranks[1].killWhole()
		pull.failsAs(host.CodePeerLost, "victim")
		offers[0].failsAs(host.CodeAbandoned, "peer_lost")

		// A read from the healthy rank that had not been stopped would now go on, into poison.
		faults.Set(faulty.None)
		ranks[1] = ranks[1].respawn()
		consumer.pull(offerAll(ranks, newPrompt())...).endsOK()
	})
}

func TestAClaimMayComeBeforeItsOffer(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	early := newPrompt()
	early.key = strings.Repeat("5a", 16)
	pull := consumer.pullOf(early, host.Ticket{Address: producer.Status().Address, Key: early.key})

	works(producer, consumer) // over the same link, so the early claim has arrived
	pull.isLive()
	offer := producer.offerOf(early)
	pull.endsOK()
	offer.endsOK()
}

func TestAClaimWaitsOnlyTheStallTimeForItsOffer(t *testing.T) {
	t.Parallel()
	ticket := host.Ticket{Address: open(t, "producer").Status().Address, Key: strings.Repeat("5a", 16)}
	open(t, "consumer", briefStall).pullOf(newPrompt(), ticket).failsAs(host.CodeLeaseExpired, "never offered")
}

func TestAFlippedBitIsCorruptIfEitherSideAsksForChecksums(t *testing.T) {
	each(t, []string{"producer", "consumer"}, func(t *testing.T, asker string) {
		options := map[string][]option{"consumer": {otherLayout, onFaulty(faulty.New(t, "tcp", faulty.FlipBit))}}
		options[asker] = append(options[asker], checksum)
		producer, consumer := open(t, "producer", options["producer"]...), open(t, "consumer", options["consumer"]...)

		offer := producer.offer()
		consumer.pull(offer).failsAs(host.CodeCorrupt, "checksum")
		offer.failsAs(host.CodeCorrupt, "checksum")
		works(producer, consumer)
	})
}
