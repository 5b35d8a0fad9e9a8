package sidecar

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

// residentMiB returns a process's resident memory, leaving out the arenas that it maps.
func residentMiB(b *testing.B, pid int) float64 { return statusMiB(b, pid, "RssAnon", "RssFile") }

// statusMiB adds up some of the sizes in a process's status file.
func statusMiB(b *testing.B, pid int, fields ...string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(b, err)
	kinds := regexp.MustCompile(`(?:`+strings.Join(fields, "|")+`):\s+(\d+) kB`).FindAllSubmatch(status, -1)
	require.Len(b, kinds, len(fields))
	total := 0.0
	for _, kind := range kinds {
		kib, err := strconv.ParseFloat(string(kind[1]), 64)
		require.NoError(b, err)
		total += kib / 1024
	}
	return total
}

// BenchmarkLiveRequests keeps 10,000 offers live on one sidecar, and a hold and then a pull for
// each on another. The pulls stay live because the producer's plugin is stopped.
func BenchmarkLiveRequests(b *testing.B) {
	const requests = 10_000
	for _, length := range []int{1024, 8192} {
		b.Run(fmt.Sprint("tokens=", length), func(b *testing.B) {
			each := length / 16
			// Each pull needs blocks of its own, so a token is shrunk to one byte.
			config := object{
				"transports": []object{{"name": "tcp", "options": object{"timeout": "10m"}}},
				"cache":      object{"dtype": "uint8", "layers": 1, "mla": true, "kv_heads": 1, "head_size": 1, "blocks": requests * each},
				"timeouts":   object{"stall": "10m", "lease": "10m", "pull": "10m"},
			}
			producer, consumer := start(b, config), start(b, config)
			table := func(i int) []int { // no two blocks of a request are neighbours
				blocks := make([]int, each)
				for j := range blocks {
					blocks[j] = j*requests + i
				}
				return blocks
			}
			offer := func(i int) []api.Ticket {
				ticket, err := producer.Offer(b.Context(), api.Offer{ID: fmt.Sprint("request-", i), Blocks: table(i), Tokens: length})
				require.NoError(b, err)
				return []api.Ticket{ticket}
			}
			require.NoError(b, consumer.Pull(b.Context(), api.Pull{ID: "connect", Tickets: offer(0), Blocks: table(0)}))
			require.True(b, consumer.event().OK() && producer.event().OK())
			source, sink := producer.status().Transports[0].PID, consumer.status().Transports[0].PID
			require.NoError(b, syscall.Kill(source, syscall.SIGSTOP))

			peak := map[string]float64{}
			fill := func(request func(i int), watched map[string]int) {
				for i := range requests {
					request(i)
					for unit, pid := range watched {
						if i%100 == 99 {
							peak[unit] = max(peak[unit], residentMiB(b, pid))
						}
					}
				}
			}
			tickets := make([][]api.Ticket, requests)
			fill(func(i int) {
				tickets[i] = offer(i)
				require.NoError(b, consumer.Hold(b.Context(), api.Hold{ID: fmt.Sprint("request-", i), Tickets: tickets[i]}))
			}, map[string]int{"offers-MiB": producer.Process.Pid, "holds-MiB": consumer.Process.Pid})
			fill(func(i int) {
				require.NoError(b, consumer.Pull(b.Context(), api.Pull{ID: fmt.Sprint("request-", i), Tickets: tickets[i], Blocks: table(i)}))
			}, map[string]int{"pulls-MiB": consumer.Process.Pid, "plugin-MiB": sink})
			require.Equal(b, requests, producer.status().Live.Offers)
			require.Equal(b, requests, consumer.status().Live.Pulls)

			b.ReportMetric(0, "ns/op")
			for unit, mib := range peak {
				b.ReportMetric(mib, unit)
			}
		})
	}
}

// cpuTime returns how long all the threads of these processes have run.
func cpuTime(b *testing.B, pids []int) (total time.Duration) {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
		require.NotEmpty(b, threads)
		for _, thread := range threads {
			text, err := os.ReadFile(thread)
			require.NoError(b, err)
			ns, err := strconv.Atoi(strings.Fields(string(text))[0])
			require.NoError(b, err)
			total += time.Duration(ns)
		}
	}
	return total
}

// BenchmarkIdle watches a sidecar with the default timeouts that has pulled from a peer and been
// pulled from, while its engine waits for events.
func BenchmarkIdle(b *testing.B) {
	for _, transports := range [][]string{{"shm", "tcp"}, {"nixl", "shm", "tcp"}} {
		b.Run(strings.Join(transports, "+"), func(b *testing.B) {
			testbin.Build(b, "cmd/kvhaul-plugin-"+transports[0])
			config := object{"transports": transports, "timeouts": object{}}
			if code, out, _ := configure(b, config).run("doctor"); code != 0 {
				b.Skip(out)
			}
			n, peer := start(b, config), start(b, config)
			move(peer, n, "in")
			move(n, peer, "out")
			pids := []int{n.Process.Pid}
			for _, plugin := range n.status().Transports {
				pids = append(pids, plugin.PID)
			}

			began, before := time.Now(), cpuTime(b, pids)
			events, err := n.Events(b.Context(), n.seq, 15*time.Second)
			require.NoError(b, err)
			require.Empty(b, events)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(100*float64(cpuTime(b, pids)-before)/float64(time.Since(began)), "%core")
			b.ReportMetric(residentMiB(b, pids[0]), "sidecar-MiB")
		})
	}
}
