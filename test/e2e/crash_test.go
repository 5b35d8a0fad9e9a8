package e2e

import (
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestAPluginsDeathFailsItsPullsAndNothingElse(t *testing.T) {
	const killed, signalled = "sigkill", "sigsegv"
	causes := map[faulty.Fault]string{
		killed: "signal SIGKILL", signalled: "signal SIGSEGV", faulty.Segfault: "signal SIGSEGV",
		faulty.Panic: "panic: " + faulty.ErrorText, faulty.Exit: "exit status 0",
	}
	each(t, []faulty.Fault{killed, signalled, faulty.Segfault, faulty.Panic, faulty.Exit}, func(t *testing.T, death faulty.Fault) {
		other := open(t, "other")
		victim, faults := paused(t, "tcp")
		ownOffer, held := victim.StartOffer(), victim.StartHold(other.StartOffer())
		offer := other.StartOffer()
		pull := victim.StartPull(offer).InMidRead()

		switch death {
		case killed:
			require.NoError(t, victim.plugin().Kill())
		case signalled:
			require.NoError(t, victim.plugin().Signal(syscall.SIGSEGV))
		default:
			faults.Set(death)
		}
		pull.FailsAs(host.CodePluginCrashed, causes[death])
		require.ElementsMatch(t, pull.Blocks, pull.Event.InvalidBlocks)
		offer.FailsAs(host.CodeAbandoned, "plugin_crashed")

		faults.Set(faulty.None)
		held.Pull().EndsOK()
		other.StartPull(ownOffer).EndsOK()
		ownOffer.EndsOK()
	})
}

func TestReadersOfADeadPluginFindItsSuccessor(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer := open(t, "producer", on(transport))
		consumer, faults := paused(t, transport)
		spare := producer.StartOffer()
		pull := consumer.StartPull(producer.StartOffer()).InMidRead()

		plugin := producer.plugin()
		require.NoError(t, plugin.Kill())
		awaitExit(t, plugin)
		faults.Set(faulty.None)
		if transport != "shm" || !pull.Wait().OK() { // shared memory may outlast its plugin
			pull.FailsAs(host.CodePeerLost, "plugin of producer .* died")
		}
		consumer.StartPull(spare).EndsOK()
	})
}

func TestFurtherAttemptsHideACrash(t *testing.T) {
	each(t, []string{"producer", "consumer"}, func(t *testing.T, side string) {
		producer := open(t, "producer")
		consumer, faults := paused(t, "tcp", with(func(c *host.Config) { c.Attempts = 2 }))
		offer := producer.StartOffer()
		pull := consumer.StartPull(offer).InMidRead()

		plugin := map[string]*node{"producer": producer, "consumer": consumer}[side].plugin()
		require.NoError(t, plugin.Kill())
		awaitExit(t, plugin)
		faults.Set(faulty.None)
		pull.EndsOK()
		offer.EndsOK()
	})
}

func TestAPluginThatCannotStartIsRetriedUntilItIsRepaired(t *testing.T) {
	t.Parallel()
	producer := open(t, "producer")
	consumer, faults := paused(t, "tcp", with(func(c *host.Config) { c.Timeouts.Stall = 5 * brief }))
	faults.Set(faulty.PanicInOpen)
	plugin, killed := consumer.plugin(), time.Now()
	require.NoError(t, plugin.Kill())

	// The pauses before the second and third tries are a fiftieth of the stall time, and twice that.
	testkit.Eventually(t, "three starts have failed", func() bool { return consumer.count("kvhaul_plugin_failed_starts_total") >= 3 })
	require.GreaterOrEqual(t, time.Since(killed), 3*consumer.config.Timeouts.Stall/50)
	status := consumer.Status().Transports[0]
	require.Equal(t, "down", status.State)
	require.Contains(t, status.Detail, faulty.ErrorText)
	consumer.StartPull(producer.StartOffer()).FailsAs(host.CodeNoTransport, faulty.ErrorText)

	faults.Set(faulty.None)
	consumer.pluginAfter(plugin)
	works(producer, consumer)
}

func TestPluginsDieWithTheirHostAndAnotherTakesItsPlace(t *testing.T) {
	each(t, transports, func(t *testing.T, transport string) {
		producer, consumer := spawn(t, "producer", onFaulty(faulty.New(t, transport, faulty.OutliveHost))), open(t, "consumer", on(transport))
		works(producer, consumer)
		producer.killWhole()

		successor := producer.respawn()
		require.Equal(t, producer.sidecar.Address, successor.sidecar.Address)
		works(successor, consumer)
	})
}
