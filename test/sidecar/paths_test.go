package sidecar

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// These tests are about paths that are only half broken: the side channel works, and so may a handshake.

func TestAConsumerBehindAFirewallHarmsNoOther(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft, needsTbf) {
		return
	}
	here, outside, there := newMachine(t), newMachine(t), newMachine(t)
	join(here, there, 0)
	join(outside, there, 1)
	outside.sh("ip route add 10.0.0.0/24 via 10.0.1.2")
	there.filter("iifname eth1 tcp dport 5700 reject with tcp reset")
	there.sh("tc qdisc add dev eth0 root tbf rate 20mbit burst 64k latency 20ms")
	producer := there.configure(overTCP("10.0.0.2:5600", object{"port": 5700})).start()
	healthy, blocked := here.configure(overTCP("127.0.0.1:0", nil)).start(), outside.configure(overTCP("127.0.0.1:0", nil)).start()
	plugin := producer.pids()

	failures := 0
	fail := func() {
		failures++
		ticket, err := producer.Offer(t.Context(), api.Offer{ID: "blocked", Blocks: []int{0}, Tokens: 1})
		require.NoError(t, err)
		event := blocked.pull("blocked", ticket)
		assert.Equal(t, "no_transport", event.Code)
		assert.Contains(t, event.Cause, "10.0.0.2:5700")
		assert.Equal(t, "abandoned", producer.event().Code)
	}
	for range 10 { // nobody else has been served yet
		fail()
	}
	ticket, err := producer.Offer(t.Context(), api.Offer{ID: "long", Blocks: firstBlocks(wideBlocks), Tokens: wideBlocks * 16})
	require.NoError(t, err)
	require.NoError(t, healthy.Hold(t.Context(), api.Hold{ID: "long", Tickets: []api.Ticket{ticket}}))
	require.NoError(t, healthy.Pull(t.Context(), api.Pull{ID: "long", Tickets: []api.Ticket{ticket}, Blocks: firstBlocks(wideBlocks)}))
	testkit.Eventually(t, "the end of the long pull", func() bool {
		ticket, err := producer.Offer(t.Context(), api.Offer{ID: fmt.Sprint("b", failures), Blocks: []int{0}, Tokens: 1})
		require.NoError(t, err)
		failures++
		assert.Equal(t, "no_transport", blocked.pull("blocked", ticket).Code)
		return healthy.status().Live.Pulls == 0
	})
	assert.True(t, healthy.event().OK())
	assert.Equal(t, plugin, producer.pids(), "after %d complaints", failures)
}

func firstBlocks(n int) (blocks []int) {
	for b := range n {
		blocks = append(blocks, b)
	}
	return blocks
}

func TestOneOfTwoLinksIsHalfBroken(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	for _, fault := range []string{"meta length gt 1500 drop", "numgen random mod 5 eq 0 drop"} {
		for _, interfaces := range [][]string{{"eth1", "eth0"}, {"eth0", "eth1"}} {
			t.Log(fault, interfaces)
			here, there := newMachine(t), newMachine(t)
			for n := range 2 {
				join(here, there, n)
				for _, m := range []*machine{here, there} { // with one frame in each packet, as on a wire
					m.sh("ip link set eth%d mtu 9000 gso_max_segs 1", n)
				}
			}
			here.filter("iifname eth1 " + fault)
			producer := there.configure(overTCP("10.0.0.2:5600", object{"port": 5700, "interfaces": interfaces})).start()
			consumer := here.configure(overTCP("127.0.0.1:0", nil)).start()
			for i := range 12 {
				moveWide(producer, consumer, strconv.Itoa(i))
			}
			testkit.Eventually(t, "the status to name the link", func() bool {
				moveWide(producer, consumer, "more")
				return strings.Contains(consumer.pluginDetail(), "down: 10.0.1.2:5700")
			})
			consumer.awaitLog("10.0.1.2:5700 is down")
			assert.Equal(t, 1, strings.Count(consumer.Log(), "10.0.1.2:5700 is down"))

			here.filter()
			consumer.awaitLog("10.0.1.2:5700 is up")
		}
	}
}

// tcpThenShm is the config of a node whose preferred transport the rule dropLargePackets breaks.
func tcpThenShm(attempts int) object {
	return object{"transports": []string{"tcp", "shm"}, "attempts": attempts, "timeouts": object{"start": "1m", "stall": "1s", "lease": "5m"}}
}

const dropLargePackets = "meta length gt 4200 drop"

func TestThePreferredTransportCarriesNothing(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	m := newMachine(t)
	m.filter(dropLargePackets)
	producer := m.configure(tcpThenShm(1)).start()
	once, twice := m.configure(tcpThenShm(1)).start(), m.configure(tcpThenShm(2)).start()

	event := once.pull("r", producer.offer("r"))
	assert.Equal(t, "stalled", event.Code)
	assert.Contains(t, event.Cause, "MTU")
	producer.event()
	for _, consumer := range []*node{once, twice} {
		assert.Equal(t, "shm", move(producer, consumer, "r"))
		assert.Contains(t, consumer.status().Peers[0].Detail, "MTU")
	}

	t.Log("a probe in the background fails, and no pull pays for it")
	probes := func() int { return strings.Count(m.sh("nft list counter inet t probes"), "packets 0 ") }
	m.sh("nft 'add counter inet t probes; insert rule inet t c meta length gt 4200 counter name probes'")
	testkit.Eventually(t, "large packets again", func() bool {
		assert.Equal(t, "shm", move(producer, once, "r"))
		return probes() == 0
	})

	m.filter()
	testkit.Eventually(t, "the return to tcp", func() bool { return move(producer, once, "r") == "tcp" })
}

func TestDoctorSuspectsTheMTU(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	m := newMachine(t)
	peer := m.configure(tcpThenShm(1)).start().status().Address
	onlyTCP := tcpThenShm(1)
	onlyTCP["transports"] = []string{"tcp"}
	for _, c := range []struct {
		rule, want string
		config     object
	}{
		{dropLargePackets, `^fail: no_transport: .*MTU.*ping -M do`, onlyTCP},
		{dropLargePackets, `^warn: .*will use shm.*MTU.*ping -M do`, tcpThenShm(1)},
		{"meta length gt 1000 drop", `^fail: peer_lost: .*MTU.*ping -M do`, onlyTCP}, // even the side channel's handshake
	} {
		m.filter(c.rule)
		_, findings := m.configure(c.config).doctor("--peer", peer)
		assert.Regexp(t, c.want, findings["peer "+peer])
		assert.NotContains(t, findings["peer "+peer], "EOF")
	}
}

func TestAReloadMayNotCutOffThePeersInUse(t *testing.T) {
	t.Parallel()
	both := object{"transports": []string{"shm", "tcp"}}
	for _, side := range []string{"producer", "consumer"} {
		n, peer := start(t, both), start(t, only("tcp"))
		producer, consumer := n, peer
		if side == "consumer" {
			producer, consumer = peer, n
		}
		assert.Equal(t, "tcp", move(producer, consumer, "before"))
		plugins := n.pids()

		n.edit(only("shm"))
		_, err := n.Reload(t.Context())
		assert.ErrorContains(t, err, "without tcp, 1 of the peers in use would be cut off", side)
		assert.Equal(t, plugins, n.pids(), side)
		assert.Equal(t, "tcp", move(producer, consumer, "after"))

		peer.reload(both)
		n.reload(only("shm"))
		assert.Equal(t, "shm", move(producer, consumer, "at last"))
	}
}

func TestAReloadTestsTheNewTransportWithPayload(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	m := newMachine(t)
	m.filter(dropLargePackets)
	onlyShm := tcpThenShm(1)
	onlyShm["transports"] = []string{"shm"}
	producer, consumer := m.configure(tcpThenShm(1)).start(), m.configure(onlyShm).start()
	move(producer, consumer, "before")

	consumer.edit(only("tcp"))
	_, err := consumer.Reload(t.Context())
	assert.ErrorContains(t, err, "MTU")
	assert.Len(t, consumer.pids(), 1)
	assert.Equal(t, "shm", move(producer, consumer, "after"))

	m.filter()
	consumer.reload(only("tcp"))
	assert.Equal(t, "tcp", move(producer, consumer, "at last"))
}
