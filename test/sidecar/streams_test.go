package sidecar

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

const (
	needsNft = "nft add table inet t; nft add chain inet t c; nft add rule inet t c tcp dport 1 counter reject with tcp reset; ss"
	needsTbf = "tc qdisc add dev lo root tbf rate 1mbit burst 10k latency 1s"

	// A wide request is 6 MiB, which is a slice or more for each of four streams.
	wideBlocks = 256
)

// overTCP is the config of a node that has only tcp, four streams and room for a wide request.
// Its stall time is too short to try dead addresses in turn.
func overTCP(listen string, options object) object {
	all := object{"streams": 4}
	for key, value := range options {
		all[key] = value
	}
	return object{
		"listen": listen, "cache": object{"blocks": wideBlocks}, "transports": []object{{"name": "tcp", "options": all}},
		"timeouts": object{"start": "1m", "stall": "4s", "pull": "1m", "lease": "5m"},
	}
}

// startWide begins to move a whole arena. The function that it returns requires the right bytes.
func startWide(producer, consumer *node, id string) (finish func()) {
	t, cache := producer.t, smallCache
	t.Helper()
	cache.Blocks = wideBlocks
	l, err := pattern.New(cache)
	require.NoError(t, err)
	from := pattern.Request{Seed: seed(id), Tokens: wideBlocks * 16}
	to := from
	for b := range wideBlocks {
		from.Blocks, to.Blocks = append(from.Blocks, b), append(to.Blocks, wideBlocks-1-b)
	}
	l.Fill(producer.Arena(), from)
	pattern.PoisonAll(consumer.Arena())
	ticket, err := producer.Offer(t.Context(), api.Offer{ID: id, Blocks: from.Blocks, Tokens: from.Tokens})
	require.NoError(t, err)
	require.NoError(t, consumer.Pull(t.Context(), api.Pull{ID: id, Tickets: []api.Ticket{ticket}, Blocks: to.Blocks}))
	return func() {
		t.Helper()
		event := consumer.event()
		require.True(t, event.OK(), "%+v", event)
		require.NoError(t, l.Verify(consumer.Arena(), to))
		require.True(t, producer.event().OK())
	}
}

func moveWide(producer, consumer *node, id string) {
	producer.t.Helper()
	startWide(producer, consumer, id)()
}

// filter replaces the rules for the packets that come to the machine.
func (m *machine) filter(rules ...string) {
	m.sh("nft 'flush ruleset; table inet t { chain c { type filter hook input priority 0; %s }; }'", strings.Join(append(rules, ""), "; "))
}

// flowsTo lists the source ports of the machine's connections to a port, as a set for nft.
func (m *machine) flowsTo(port int) string {
	var ports []string
	for _, found := range regexp.MustCompile(`:(\d+) +\S+:\d+`).FindAllStringSubmatch(m.sh("ss -Htn state established dport = :%d", port), -1) {
		ports = append(ports, found[1])
	}
	require.NotEmpty(m.t, ports)
	return "{ " + strings.Join(ports, ", ") + " }"
}

// receivedOn returns how many bytes have come to the machine over link n.
func (m *machine) receivedOn(n int) int {
	_, counters, _ := strings.Cut(m.sh("cat /proc/net/dev"), fmt.Sprintf("eth%d:", n))
	bytes, err := strconv.Atoi(strings.Fields(counters)[0])
	require.NoError(m.t, err)
	return bytes
}

func (n *node) pluginDetail() string { return n.status().Transports[0].Detail }

func (n *node) awaitLog(words string) {
	n.t.Helper()
	testkit.Eventually(n.t, "a line with "+words, func() bool { return strings.Contains(n.Log(), words) })
}

func TestSevenOfEightAddressesDropPackets(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	var dead []string
	for i := range 7 {
		dead = append(dead, fmt.Sprintf("10.0.0.%d", 11+i))
		there.sh("ip address add %s/24 dev eth0", dead[i])
	}
	there.filter("ip daddr 10.0.0.11-10.0.0.17 drop")

	consumer := here.configure(overTCP("127.0.0.1:0", nil)).start()
	for _, interfaces := range [][]string{append(dead[:7:7], "10.0.0.2"), append([]string{"10.0.0.2"}, dead...)} {
		producer := there.configure(overTCP("10.0.0.2:0", object{"interfaces": interfaces})).start()
		for i := range 5 {
			moveWide(producer, consumer, strconv.Itoa(i))
		}
	}
	testkit.Eventually(t, "the status to name them", func() bool { return strings.Contains(consumer.pluginDetail(), "down: 10.0.0.11:") })
	assert.NotContains(t, consumer.pluginDetail(), "10.0.0.2:")
}

func TestAMiddleboxEndsFlows(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsNft, needsTbf) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	producer := there.configure(overTCP("10.0.0.2:5600", object{"port": 5700})).start()
	consumer := here.configure(overTCP("127.0.0.1:0", nil)).start()
	moveWide(producer, consumer, "first")

	const reset, forget = "reject with tcp reset", "drop"
	end := func(port int, how string) string { return fmt.Sprintf("tcp sport %s %s", here.flowsTo(port), how) }
	for name, rules := range map[string]func() []string{
		"idle streams are reset":     func() []string { return []string{end(5700, reset)} },
		"idle streams are forgotten": func() []string { return []string{end(5700, forget)} },
		"the side channel is reset":  func() []string { return []string{end(5600, reset)} },
		"both are reset":             func() []string { return []string{end(5600, reset), end(5700, reset)} },
	} {
		t.Log(name)
		there.filter(rules()...)
		moveWide(producer, consumer, name)
	}

	there.sh("tc qdisc add dev eth0 root tbf rate 40mbit burst 64k latency 20ms")
	for _, how := range []string{reset, forget} {
		t.Log("in mid-read:", how)
		finish := startWide(producer, consumer, how)
		testkit.Eventually(t, "the first bytes", func() bool { return !consumer.untouched() })
		there.filter(end(5700, how))
		finish()
	}
}

func TestALinkGoesDownAndReturns(t *testing.T) {
	t.Parallel()
	if !withMachines(t, needsTbf) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	join(here, there, 1)
	there.sh("tc qdisc add dev eth1 root tbf rate 20mbit burst 64k latency 20ms") // so that reads are on it when it fails
	producer := there.configure(overTCP("10.0.0.2:5600", object{"port": 5700, "interfaces": []string{"eth0", "eth1"}})).start()
	consumer := here.configure(overTCP("127.0.0.1:0", nil)).start()

	// startOnBoth returns once a pull has a good part of a slice from link 1.
	startOnBoth := func() (finish func()) {
		testkit.Eventually(t, "a pull that uses link 1", func() bool {
			before := here.receivedOn(1)
			finish = startWide(producer, consumer, "r")
			used := false
			testkit.Eventually(t, "bytes on link 1, or the pull's end", func() bool {
				used = here.receivedOn(1) > before+100_000
				return used || consumer.status().Live.Pulls == 0
			})
			if !used {
				finish()
			}
			return used
		})
		return finish
	}
	finish := startOnBoth()
	there.sh("ip link set eth1 down")
	finish()
	moveWide(producer, consumer, "meanwhile")
	consumer.awaitLog("10.0.1.2:5700 is down")
	testkit.Eventually(t, "the status to name it", func() bool { return strings.Contains(consumer.pluginDetail(), "down: 10.0.1.2:5700") })

	there.sh("ip link set eth1 up")
	consumer.awaitLog("10.0.1.2:5700 is up")
	testkit.Eventually(t, "the status to drop it", func() bool { return !strings.Contains(consumer.pluginDetail(), "down") })
	startOnBoth()()
}
