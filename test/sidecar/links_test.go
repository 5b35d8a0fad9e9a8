package sidecar

import (
	"net"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

func portOf(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

func TestANameMovesToAnotherMachine(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	here := newMachine(t)
	settings := only("tcp")
	settings["listen"], settings["advertise"], settings["timeouts"] = ":5600", "prefill", object{"start": "1m", "stall": "10s"}
	var machines []*machine
	var producers []*node
	for n := range 3 {
		m := newMachine(t)
		join(here, m, n)
		m.setHosts("10.0." + strconv.Itoa(n) + ".2 prefill")
		machines, producers = append(machines, m), append(producers, m.configure(settings).start())
	}
	here.setHosts("10.0.0.2 prefill")
	settings["listen"], settings["advertise"] = "127.0.0.1:0", "127.0.0.1"
	consumer := here.configure(settings).start()
	move(producers[0], consumer, "first")

	for n, early := range []bool{false, true} {
		stale := producers[n].offer("stale")
		machines[n].filter("drop")
		here.setHosts("10.0." + strconv.Itoa(n+1) + ".2 prefill")
		ticket := producers[n+1].offer("r")
		if early {
			ticket.Incarnation = ""
		}
		event := consumer.pull("r", ticket)
		require.True(t, event.OK(), "early: %t: %+v", early, event)
		assert.Equal(t, "peer_lost", consumer.pull("stale", stale).Code)
	}
}

func TestALinkIsReplacedOnlyForItsSilence(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft, needsTbf) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	producer := there.configure(overTCP("10.0.0.2:5600", nil)).start()
	consumer := here.configure(overTCP("127.0.0.1:0", nil)).start()
	moveWide(producer, consumer, "first")

	t.Log("a ticket of another incarnation is refused on the link that there is")
	link, forged := here.flowsTo(5600), producer.offer("r")
	forged.Incarnation = "0123456789abcdef0123456789abcdef"
	require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "forged", Tickets: []api.Ticket{forged}}))
	assert.Equal(t, "peer_lost", consumer.event().Code)
	assert.Equal(t, link, here.flowsTo(5600))
	require.NoError(t, producer.Cancel(t.Context(), "r"))
	producer.event()

	t.Log("a middlebox forgets the idle link")
	there.filter("tcp sport " + link + " drop")
	moveWide(producer, consumer, "idle")

	t.Log("and then the new one, in mid-read")
	there.sh("tc qdisc add dev eth0 root tbf rate 40mbit burst 64k latency 20ms")
	finish := startWide(producer, consumer, "busy")
	testkit.Eventually(t, "the first bytes", func() bool { return !consumer.untouched() })
	there.filter("tcp sport " + here.flowsTo(5600) + " drop")
	finish()

	t.Log("a frozen producer's kernel accepts new links, which must not keep its pulls waiting")
	ticket := producer.offer("frozen")
	producer.signal(syscall.SIGSTOP)
	defer producer.signal(syscall.SIGCONT)
	assert.Equal(t, "stalled", consumer.pull("frozen", ticket).Code)
}

func TestIdleLinksGiveWay(t *testing.T) {
	t.Parallel()
	if !withMachines(t) {
		return
	}
	m := newMachine(t)
	for _, limited := range []string{"consumer", "producer"} {
		settings := object{"listen": ":0", "advertise": "127.0.0.1"}
		nodes := map[string]*node{"consumer": m.configure(settings), "producer": m.configure(settings)}
		nodes[limited].withDescriptors(128)
		producer, consumer := nodes["producer"].start(), nodes["consumer"].start()
		pull := func(ticket api.Ticket) {
			event := consumer.pull("r", ticket)
			require.True(t, event.OK(), "with the %s limited: %+v", limited, event)
			require.True(t, producer.event().OK())
		}

		held := underAlias(producer.offer("held"), 200)
		require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "held", Tickets: []api.Ticket{held}}))
		const peers = 150
		for i := range peers {
			pull(underAlias(producer.offer("r"), i))
			pull(producer.offer("r"))
		}
		var kept []string
		for _, peer := range consumer.status().Peers {
			kept = append(kept, peer.Address)
		}
		assert.Contains(t, kept, underAlias(held, peers-1).Address)
		assert.NotContains(t, kept, underAlias(held, 0).Address)

		pull(underAlias(producer.offer("r"), 0))
		layout(t).Fill(producer.Arena(), pattern.Request{Seed: seed("held"), Blocks: sourceBlocks, Tokens: tokens})
		assert.True(t, consumer.pull("held", held).OK(), "the oldest link was in use")
		assert.NotContains(t, nodes[limited].Log(), ranOut)
	}
}
