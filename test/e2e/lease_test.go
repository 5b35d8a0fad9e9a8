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
			p := newPrompt()
			p.id = "used again"
			offer := producer.offerOf(p)
			pull := consumer.pull(offer)
			cancelled, other, othersCode := offer, pull, host.CodeLeaseExpired
			if side == "pull" {
				cancelled, other, othersCode = pull, offer, host.CodeAbandoned
			}

			if pause := unix.NsecToTimespec(int64(rand.N(2 * delay))); delay > 10*time.Microsecond {
				_ = unix.Nanosleep(&pause, nil) // an early wake is as good
			}
			cancelled.cancel()
			require.Contains(t, []host.Code{"", host.CodeCancelled}, cancelled.wait().Code)
			require.Contains(t, []host.Code{"", othersCode}, other.wait().Code)
			require.False(t, pull.event.OK() && !offer.event.OK(), "the pull ended ok on a lease that did not hold")

			if endings[cancelled.event.OK()]++; cancelled.event.OK() {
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
		offer := producer.offer()
		pull := consumer.pull(offer).inMidRead()

		offer.cancel()
		offer.failsAs(host.CodeCancelled, "cancel") // and its blocks have been overwritten
		faults.Set(faulty.None)
		pull.failsAs(host.CodeLeaseExpired, "before the pull was confirmed")
		works(producer, consumer)
	})
}

func TestAPullWhoseLeaseExpiresInMidReadIsNeverOK(t *testing.T) {
	t.Parallel()
	faults := faulty.New(t, "tcp", faulty.Pause)
	producer, consumer := open(t, "producer", briefLease), spawn(t, "consumer", onFaulty(faults))
	offer := producer.offer()
	pull := consumer.pull(offer).inMidRead()

	rig.Freeze(consumer.sidecar.Process)
	offer.failsAs(host.CodeLeaseExpired, "renewed")
	faults.Set(faulty.None)
	testkit.Eventually(t, "the plugin has read the overwritten blocks", func() bool { return consumer.layout.Progress(consumer.Arena(), pull.place) == 1 })
	rig.Thaw(consumer.sidecar.Process)
	pull.failsAs(host.CodeLeaseExpired, "before the pull was confirmed")
	works(producer, consumer)
}

func TestAHoldKeepsALeaseThatWouldHaveExpired(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer", briefLease), open(t, "consumer")
	kept := producer.offer()
	hold := consumer.hold(kept)

	var lapsed *request
	for range 2 { // lease times, both after the hold began
		lapsed = producer.offer().failsAs(host.CodeLeaseExpired, "no consumer claimed")
	}
	require.False(t, consumer.pull(lapsed).failsAs(host.CodeLeaseExpired, "no lease").written)
	hold.pull().endsOK()
	kept.endsOK()
}

func TestAConsumerThatGivesUpFreesTheProducerAtOnce(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp")

	for _, start := range []func(*request) *request{
		func(offer *request) *request { return consumer.pull(offer) }, // before the first hello
		func(offer *request) *request { return consumer.hold(offer) },
		func(offer *request) *request { return consumer.pull(offer).inMidRead() },
	} {
		offer := producer.offer()
		pull := start(offer)
		pull.cancel()
		pull.failsAs(host.CodeCancelled, "cancel")
		offer.failsAs(host.CodeAbandoned, "consumer gave up: cancelled")
	}
	faults.Set(faulty.None)
	works(producer, consumer)
}

func TestAConsumerThatHasTheWholePrefixFreesTheProducer(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer"), open(t, "consumer")
	offer := producer.offer()
	nothing := offer.prompt
	nothing.skip = nothing.tokens

	require.Zero(t, consumer.pullOf(nothing, offer.tickets...).endsOK().event.Bytes)
	offer.endsOK()
}

func TestADeadConsumersLeaseExpires(t *testing.T) {
	t.Parallel()
	producer, consumer := open(t, "producer", briefLease), spawn(t, "consumer", onFaulty(faulty.New(t, "tcp", faulty.Pause)))
	offer := producer.offer()
	consumer.pull(offer).inMidRead()

	consumer.sidecar.Kill()
	offer.failsAs(host.CodeLeaseExpired, "renewed")
	works(producer, open(t, "another"))
}

func TestAForgedOrUsedTicketDoesNotDisturbTheFirstReader(t *testing.T) {
	t.Parallel()
	producer, other := open(t, "producer"), open(t, "other")
	consumer, faults := paused(t, "tcp")
	offer := producer.offer()
	first := consumer.pull(offer).inMidRead()

	forged := offer.tickets[0]
	forged.Key = strings.Repeat("0", len(forged.Key))
	for _, thief := range []*node{consumer, other} {
		for _, ticket := range []host.Ticket{forged, offer.tickets[0]} {
			require.False(t, thief.pullOf(newPrompt(), ticket).failsAs(host.CodeLeaseExpired, "no lease").written)
		}
	}
	offer.isLive()
	faults.Set(faulty.None)
	first.endsOK()
	offer.endsOK()
	consumer.pull(offer).failsAs(host.CodeLeaseExpired, "no lease")
}
