package e2e

import (
	"testing"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func TestAPartitionStallsOnlyThePullsAcrossIt(t *testing.T) {
	t.Parallel()
	configOf(t, "", onFaulty(faulty.New(t, "tcp", faulty.None))) // builds the programs
	if !testkit.Isolated(t, []string{"nft", "add table ip probe"}) {
		return
	}
	const farSide = "127.0.0.2"
	far, near := open(t, "far", with(func(c *host.Config) { c.Listen = farSide + ":0" })), open(t, "near")
	consumer, faults := paused(t, "tcp", briefStall)
	pull := consumer.StartPull(far.StartOffer()).InMidRead()

	testkit.Run(t, "nft", "add table ip cut; add chain ip cut in { type filter hook input priority 0; };"+
		"add rule ip cut in ip saddr "+farSide+" drop; add rule ip cut in ip daddr "+farSide+" drop")
	faults.Set(faulty.None)
	tradeUntil(pull.Ended, near, consumer)
	pull.FailsAs(host.CodeStalled, "far")

	// Over a link that still seemed open, a new pull would wait for TCP to retransmit.
	testkit.Eventually(t, "the peer has been dropped", func() bool { return len(consumer.Status().Peers) == 1 })
	testkit.Run(t, "nft", "delete table ip cut")
	works(far, consumer)
}
