package sidecar

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

const ranOut = "out of file descriptors"

// underAlias returns a ticket that names its producer by the i-th of its loopback addresses.
// To the consumer each is another peer, and to the producer another consumer.
func underAlias(ticket api.Ticket, i int) api.Ticket {
	_, port, _ := net.SplitHostPort(ticket.Address)
	ticket.Address = fmt.Sprintf("127.0.9.%d:%s", i+1, port)
	return ticket
}

// tcpWithDescriptors returns a program that runs the tcp plugin under a limit that its host does
// not have, so that the host's own bounds on peers cannot help it.
func tcpWithDescriptors(t *testing.T, limit int) string {
	return testbin.Wrap(t, "cmd/kvhaul-plugin-tcp", fmt.Sprint("ulimit -n ", limit))
}

func TestStreamsGiveWay(t *testing.T) {
	t.Parallel()
	if !withMachines(t) {
		return
	}
	const peers, each = 40, 80 // blocks, which is a slice for each of four streams
	m := newMachine(t)
	for _, limited := range []string{"consumer", "producer"} {
		nodes := map[string]*node{}
		for _, side := range []string{"consumer", "producer"} {
			transport := object{"name": "tcp", "options": object{"streams": 4}}
			if side == limited {
				transport["path"] = tcpWithDescriptors(t, 64)
			}
			nodes[side] = m.configure(object{
				"listen": ":0", "advertise": "127.0.0.1", "cache": object{"blocks": peers * each}, "transports": []object{transport},
			}).start()
		}
		producer, consumer := nodes["producer"], nodes["consumer"]
		pull := func(i int) {
			id, blocks := strconv.Itoa(i), make([]int, each)
			for b := range blocks {
				blocks[b] = i*each + b
			}
			ticket, err := producer.Offer(t.Context(), api.Offer{ID: id, Blocks: blocks, Tokens: 16 * each})
			require.NoError(t, err)
			require.NoError(t, consumer.Pull(t.Context(), api.Pull{ID: id, Tickets: []api.Ticket{underAlias(ticket, i)}, Blocks: blocks}))
		}
		finish := func() {
			event := consumer.event()
			require.True(t, event.OK(), "with the %s limited: %s", limited, event.Cause)
			producer.event()
		}

		for i := range 2 * peers { // the second round finds its streams closed
			pull(i % peers)
			finish()
		}
		assert.NotContains(t, nodes[limited].Log(), ranOut)

		// All at once: the producer's plugin is held until the consumer wants more streams than fit.
		plugin := producer.status().Transports[0].PID
		require.NoError(t, unix.Kill(plugin, unix.SIGSTOP))
		for i := range peers {
			pull(i)
		}
		require.NoError(t, unix.Kill(plugin, unix.SIGCONT))
		served := 0
		for range peers { // on a busy machine some wait too long for their turn, and must say for what
			if event := consumer.event(); event.OK() {
				served++
			} else {
				assert.Contains(t, event.Cause, "file descriptors")
			}
			producer.event()
		}
		assert.NotZero(t, served)
		pull(0)
		finish()
	}
}

// starve leaves a process no descriptor beyond those that it has, until the function is called.
func starve(t *testing.T, pid int) (restore func()) {
	var old unix.Rlimit
	require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, nil, &old))
	lowestFree := 0
	for unix.Lstat(fmt.Sprintf("/proc/%d/fd/%d", pid, lowestFree), new(unix.Stat_t)) == nil {
		lowestFree++
	}
	require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: uint64(lowestFree), Max: old.Max}, nil))
	return func() { require.NoError(t, unix.Prlimit(pid, unix.RLIMIT_NOFILE, &old, nil)) }
}

func TestAProcessThatRunsOutSaysSo(t *testing.T) {
	t.Parallel()
	for _, process := range []string{"tcp", "shm", "host"} {
		for side, says := range map[string]string{"consumer": ranOut + ".*here", "producer": "the peer has no file descriptors"} {
			t.Run(side+"'s "+process, func(t *testing.T) {
				t.Parallel()
				settings := only(strings.Replace(process, "host", "tcp", 1))
				nodes := map[string]*node{"consumer": start(t, settings), "producer": start(t, settings)}
				producer, consumer, starved := nodes["producer"], nodes["consumer"], nodes[side]
				pid := starved.status().Transports[0].PID
				if process == "host" {
					pid = starved.Process.Pid
				}
				ticket := producer.offer("r")
				restore := starve(t, pid)
				assert.Regexp(t, says, consumer.pull("r", ticket).Cause)
				restore()

				starved.awaitLog(ranOut)
				testkit.Eventually(t, "the status to say so", func() bool {
					status := starved.status()
					return strings.Contains(fmt.Sprint(status.Warnings, status.Transports[0].Detail), ranOut)
				})
				assert.True(t, consumer.pull("next", producer.offer("next")).OK())
			})
		}
	}
}

func TestStrangersLeaveALowLimitToPeers(t *testing.T) {
	t.Parallel()
	if !withMachines(t) {
		return
	}
	m := newMachine(t)
	settings := overTCP("127.0.0.1:5600", object{"port": 5700})
	settings["timeouts"] = object{"start": "1m", "stall": "20s"}
	producer := m.configure(settings).withDescriptors(128).start()
	m.within(func() {
		for i := range 2 * 150 {
			if c, err := net.Dial("tcp", []string{"127.0.0.1:5600", "127.0.0.1:5700"}[i%2]); assert.NoError(t, err) {
				t.Cleanup(func() { c.Close() })
			}
		}
	})
	moveWide(producer, m.configure(overTCP("127.0.0.1:0", nil)).start(), "r")
	assert.NotContains(t, producer.Log(), ranOut)
}
