package e2e

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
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
func offerAll(ranks []*node, p hosttest.Prompt) (offers []*hosttest.Request) {
	for _, n := range ranks {
		offers = append(offers, n.OfferOf(p))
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
			p := hosttest.NewPrompt()
			p.Skip = skip.offered
			offers := offerAll(producers, p)
			p.Skip = skip.pulled
			var pulls []*hosttest.Request
			for _, n := range consumers {
				tickets := hosttest.TicketsOf(offers)
				rand.Shuffle(len(tickets), func(i, j int) { tickets[i], tickets[j] = tickets[j], tickets[i] })
				pulls = append(pulls, n.PullOf(p, tickets...))
			}
			for _, pull := range pulls {
				require.Equal(t, r.transport, pull.EndsOK().Event.Transport)
			}
			for _, offer := range offers {
				offer.EndsOK()
			}
		}
	})
}

func TestEachSourceMayUseAnotherTransport(t *testing.T) {
	t.Parallel()
	producers := []*node{open(t, "near", rank(0, 2), on("shm")), open(t, "far", rank(1, 2), on("tcp"))}
	pull := open(t, "consumer", on("shm", "tcp")).StartPull(offerAll(producers, hosttest.NewPrompt())...)
	require.Equal(t, "shm,tcp", pull.EndsOK().Event.Transport)
}

func TestAReplicaThatNobodyReadsIsReleasedAtOnce(t *testing.T) {
	t.Parallel()
	mla := with(func(c *host.Config) { c.Cache.KVHeads, c.Cache.MLA = 1, true })
	consumer, faults := paused(t, "tcp", mla)
	offers := offerAll(openRanks(t, "producer", 2, mla), hosttest.NewPrompt())

	pull := consumer.StartPull(offers...).InMidRead()
	offers[1].EndsOK()
	offers[0].IsLive()
	faults.Set(faulty.None)
	pull.EndsOK()
	offers[0].EndsOK()
}

func TestAnOfferLastsUntilEveryRankHasRead(t *testing.T) {
	t.Parallel()
	producer, consumers := open(t, "producer"), openRanks(t, "consumer", 2)
	offer := producer.StartOffer()
	consumers[0].StartPull(offer).EndsOK()
	require.Equal(t, 1, producer.Status().Live.Offers)
	consumers[1].StartPull(offer).EndsOK()
	offer.EndsOK()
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
		offers := offerAll(offerers, hosttest.NewPrompt())
		require.False(t, consumer.StartPull(offers...).FailsAs(host.CodeIncompatible, cause).Written)
		for _, offer := range offers {
			offer.FailsAs(host.CodeAbandoned, "incompatible")
		}
	}
	offer := ranks[0].StartOffer()
	consumer.StartPull(offer, offer).FailsAs(host.CodeIncompatible, "same rank")
	offer.FailsAs(host.CodeAbandoned, "incompatible")
	consumer.StartPull(offerAll(ranks, hosttest.NewPrompt())...).EndsOK()
}

func TestAPullOfTokensThatWereNotOfferedIsIncompatible(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	for _, asked := range []struct{ skip, tokens int }{{39, 100}, {40, 101}} {
		p := hosttest.NewPrompt()
		p.Skip = 40
		offer := producer.OfferOf(p)
		p.Skip, p.Tokens = asked.skip, asked.tokens
		require.False(t, consumer.PullOf(p, offer.Tickets...).FailsAs(host.CodeIncompatible, "offers 40 to 100").Written)
		offer.FailsAs(host.CodeAbandoned, "incompatible")
	}
}

func TestOneRanksDeathFailsThePullOnceAndReleasesTheOthers(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		ranks := []*node{open(t, "healthy", on(transport), rank(0, 2)), spawn(t, "victim", on(transport), rank(1, 2))}
		consumer, faults := paused(t, transport)
		offers := offerAll(ranks, hosttest.NewPrompt())
		pull := consumer.StartPull(offers...).InMidRead()

		ranks[1].killWhole()
		pull.FailsAs(host.CodePeerLost, "victim")
		offers[0].FailsAs(host.CodeAbandoned, "peer_lost")

		// A read from the healthy rank that had not been stopped would now go on, into poison.
		faults.Set(faulty.None)
		ranks[1] = ranks[1].respawn()
		consumer.StartPull(offerAll(ranks, hosttest.NewPrompt())...).EndsOK()
	})
}

func TestAClaimMayComeBeforeItsOffer(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	early := hosttest.NewPrompt()
	early.Key = strings.Repeat("5a", 16)
	pull := consumer.PullOf(early, host.Ticket{Address: producer.Status().Address, Key: early.Key})

	works(producer, consumer) // over the same link, so the early claim has arrived
	pull.IsLive()
	offer := producer.OfferOf(early)
	pull.EndsOK()
	offer.EndsOK()
}

func TestAClaimWaitsOnlyTheStallTimeForItsOffer(t *testing.T) {
	t.Parallel()
	ticket := host.Ticket{Address: open(t, "producer").Status().Address, Key: strings.Repeat("5a", 16)}
	open(t, "consumer", briefStall).PullOf(hosttest.NewPrompt(), ticket).FailsAs(host.CodeLeaseExpired, "never offered")
}

func TestAFlippedBitIsCorruptIfEitherSideAsksForChecksums(t *testing.T) {
	each(t, []string{"producer", "consumer"}, func(t *testing.T, asker string) {
		options := map[string][]option{"consumer": {otherLayout, onFaulty(faulty.New(t, "tcp", faulty.FlipBit))}}
		options[asker] = append(options[asker], checksum)
		producer, consumer := open(t, "producer", options["producer"]...), open(t, "consumer", options["consumer"]...)

		offer := producer.StartOffer()
		consumer.StartPull(offer).FailsAs(host.CodeCorrupt, "checksum")
		offer.FailsAs(host.CodeCorrupt, "checksum")
		works(producer, consumer)
	})
}
