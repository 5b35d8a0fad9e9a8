package e2e

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/hosttest"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

func TestACancelThatRacesTheFinishGivesOneEvent(t *testing.T) {
	each(t, []string{"offer", "pull"}, func(t *testing.T, side string) {
		producer, consumer := open(t, "producer", on("shm")), open(t, "consumer", on("shm"))
		// The delay homes in on the moment of the finish, however fast the machine is.
		delay, endings := 100*time.Microsecond, map[bool]int{}
		for began := time.Now(); min(endings[true], endings[false]) < 75; {
			require.Less(t, time.Since(began), 2*waitLimit, "the cancels never met the finish: %v", endings)
			p := hosttest.NewPrompt()
			p.ID = "used again"
			offer := producer.OfferOf(p)
			pull := consumer.StartPull(offer)
			cancelled, other, othersCode := offer, pull, host.CodeLeaseExpired
			if side == "pull" {
				cancelled, other, othersCode = pull, offer, host.CodeAbandoned
			}

			if pause := unix.NsecToTimespec(int64(rand.N(2 * delay))); delay > 10*time.Microsecond {
				_ = unix.Nanosleep(&pause, nil) // an early wake is as good
			}
			cancelled.Cancel()
			require.Contains(t, []host.Code{"", host.CodeCancelled}, cancelled.Wait().Code)
			require.Contains(t, []host.Code{"", othersCode}, other.Wait().Code)
			require.False(t, pull.Event.OK() && !offer.Event.OK(), "the pull ended ok on a lease that did not hold")

			if endings[cancelled.Event.OK()]++; cancelled.Event.OK() {
				delay -= delay / 8
			} else {
				delay += delay / 7
			}
		}
		works(producer, consumer)
	})
}

func TestAPullFromAnOfferCancelledInMidReadIsNeverOK(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer := open(t, "producer", on(transport))
		consumer, faults := paused(t, transport)
		offer := producer.StartOffer()
		pull := consumer.StartPull(offer).InMidRead()

		offer.Cancel()
		offer.FailsAs(host.CodeCancelled, "cancel") // and its blocks have been overwritten
		faults.Set(faulty.None)
		pull.FailsAs(host.CodeLeaseExpired, "before the pull was confirmed")
		works(producer, consumer)
	})
}

func TestAPullWhoseLeaseExpiresInMidReadIsNeverOK(t *testing.T) {
	t.Parallel()
	faults := faulty.New(t, "tcp", faulty.Pause)
	producer, consumer := open(t, "producer", briefLease), spawn(t, "consumer", onFaulty(faults))
	offer := producer.StartOffer()
	pull := consumer.StartPull(offer).InMidRead()

	rig.Freeze(consumer.sidecar.Process)
	offer.FailsAs(host.CodeLeaseExpired, "renewed")
	faults.Set(faulty.None)
	testkit.Eventually(t, "the plugin has read the overwritten blocks", func() bool { return consumer.Layout.Progress(consumer.Arena(), pull.Place) == 1 })
	rig.Thaw(consumer.sidecar.Process)
	pull.FailsAs(host.CodeLeaseExpired, "before the pull was confirmed")
	works(producer, consumer)
}

func TestAHoldKeepsALeaseThatWouldHaveExpired(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer", briefLease), open(t, "consumer")
	kept := producer.StartOffer()
	hold := consumer.StartHold(kept)

	var lapsed *hosttest.Request
	for range 2 { // lease times, both after the hold began
		lapsed = producer.StartOffer().FailsAs(host.CodeLeaseExpired, "no consumer claimed")
	}
	require.False(t, consumer.StartPull(lapsed).FailsAs(host.CodeLeaseExpired, "no lease").Written)
	hold.Pull().EndsOK()
	kept.EndsOK()
}

func TestAConsumerThatGivesUpFreesTheProducerAtOnce(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp")

	for _, start := range []func(*hosttest.Request) *hosttest.Request{
		func(offer *hosttest.Request) *hosttest.Request { return consumer.StartPull(offer) }, // before the first hello
		func(offer *hosttest.Request) *hosttest.Request { return consumer.StartHold(offer) },
		func(offer *hosttest.Request) *hosttest.Request { return consumer.StartPull(offer).InMidRead() },
	} {
		offer := producer.StartOffer()
		pull := start(offer)
		pull.Cancel()
		pull.FailsAs(host.CodeCancelled, "cancel")
		offer.FailsAs(host.CodeAbandoned, "consumer gave up: cancelled")
	}
	faults.Set(faulty.None)
	works(producer, consumer)
}

func TestAConsumerThatHasTheWholePrefixFreesTheProducer(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	offer := producer.StartOffer()
	nothing := offer.Prompt
	nothing.Skip = nothing.Tokens

	require.Zero(t, consumer.PullOf(nothing, offer.Tickets...).EndsOK().Event.Bytes)
	offer.EndsOK()
}

func TestADeadConsumersLeaseExpires(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer", briefLease), spawn(t, "consumer", onFaulty(faulty.New(t, "tcp", faulty.Pause)))
	offer := producer.StartOffer()
	consumer.StartPull(offer).InMidRead()

	consumer.sidecar.Kill()
	offer.FailsAs(host.CodeLeaseExpired, "renewed")
	works(producer, open(t, "another"))
}

func TestAForgedOrUsedTicketDoesNotDisturbTheFirstReader(t *testing.T) {
	t.Parallel()
	producer, other := open(t, "producer"), open(t, "other")
	consumer, faults := paused(t, "tcp")
	offer := producer.StartOffer()
	first := consumer.StartPull(offer).InMidRead()

	forged := offer.Tickets[0]
	forged.Key = strings.Repeat("0", len(forged.Key))
	for _, thief := range []*node{consumer, other} {
		for _, ticket := range []host.Ticket{forged, offer.Tickets[0]} {
			require.False(t, thief.PullOf(hosttest.NewPrompt(), ticket).FailsAs(host.CodeLeaseExpired, "no lease").Written)
		}
	}
	offer.IsLive()
	faults.Set(faulty.None)
	first.EndsOK()
	offer.EndsOK()
	consumer.StartPull(offer).FailsAs(host.CodeLeaseExpired, "no lease")
}
