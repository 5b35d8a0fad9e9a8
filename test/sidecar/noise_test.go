package sidecar

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

// A port is something that a sidecar or one of its plugins listens on.
type port struct {
	name, network, address string
	pid                    int
	half                   string // the start of a message that it understands
}

func (n *node) ports() []port {
	status, sidecar := n.status(), n.Process.Pid
	shm, tcp := status.Transports[0], status.Transports[1]
	return []port{
		{"listen", "tcp", status.Address, sidecar, "\x16\x03\x01\x02\x00\x01\x00"},
		{"metrics", "tcp", n.metricsAddress(), sidecar, "GET /metrics HTTP/1.1\r\nHost: k"},
		{"api", "unix", n.files.Socket, sidecar, "POST /v1/offers HTTP/1.1\r\nHost: k\r\nKvhaul-Incarnation: " + n.Incarnation() + "\r\nContent-Length: 99\r\n\r\n{"},
		{"tcp", "tcp", regexp.MustCompile(`127.0.0.1:\d+`).FindString(tcp.Detail), tcp.PID, "1234"},
		{"shm", "unix", shmSocket(n.t, shm.PID), shm.PID, "1234"},
	}
}

// shmSocket finds the abstract socket that the shm plugin with this process id has open.
func shmSocket(t testing.TB, pid int) string {
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/unix", pid))
	require.NoError(t, err)
	open := descriptors(pid)
	for _, row := range regexp.MustCompile(`(\d+) (@\S*shm\S*)`).FindAllStringSubmatch(string(table), -1) {
		if slices.Contains(open, "socket:["+row[1]+"]") {
			return row[2]
		}
	}
	t.Fatal("the shm plugin has no abstract socket")
	return ""
}

func descriptors(pid int) (targets []string) {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, link := range links {
		if target, err := os.Readlink(link); err == nil {
			targets = append(targets, target)
		}
	}
	return targets
}

func TestStrangersAreTurnedAway(t *testing.T) {
	t.Parallel()
	n := start(t, nil)
	noise := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)

	var strangers sync.WaitGroup
	for _, p := range n.ports() {
		for kind, sent := range map[string]string{"silence": "", "half a message": p.half, "noise": string(noise), "an endless line": strings.Repeat("A", 1<<20)} {
			conn, err := net.Dial(p.network, p.address)
			require.NoError(t, err, p.name)
			require.NoError(t, conn.SetDeadline(time.Now().Add(waitLimit)))
			strangers.Go(func() {
				defer conn.Close()
				_, _ = io.WriteString(conn, sent) // it may be cut off
				answer, err := io.ReadAll(conn)
				assert.False(t, errors.Is(err, os.ErrDeadlineExceeded), "%s stayed open after %s", p.name, kind)
				assert.Less(t, len(answer), 512, "%s served %s", p.name, kind)
				assert.NotRegexp(t, `HTTP/1.1 2`, string(answer), "%s served %s", p.name, kind)
			})
		}
	}
	assert.Equal(t, "shm", move(n, start(t, nil), "meanwhile"))
	strangers.Wait()
	assert.Equal(t, "tcp", move(n, start(t, only("tcp")), "afterwards"))
	for _, plugin := range n.status().Transports {
		assert.Zero(t, plugin.Restarts, plugin.Name)
	}
}

func TestManyIdleConnectionsLockNobodyOut(t *testing.T) {
	t.Parallel()
	const idleConns, most = 900, 600
	n := start(t, nil)
	for _, p := range n.ports() {
		transport := "tcp"
		if p.name == "shm" {
			transport = "shm"
		}
		consumer, before := start(t, only(transport)), len(descriptors(p.pid))
		var conns []net.Conn
		testkit.Eventually(t, "room in the backlog of "+p.name, func() bool {
			for len(conns) < idleConns {
				conn, err := net.Dial(p.network, p.address)
				if err != nil {
					return false
				}
				conns = append(conns, conn)
			}
			return true
		})

		// Each of these connects anew, so it is accepted after all the idle ones.
		move(n, consumer, p.name)
		status, _ := n.get("/readyz")
		assert.Equal(t, http.StatusOK, status)
		code, _, _ := n.run("status")
		assert.Equal(t, 0, code)
		assert.Less(t, len(descriptors(p.pid)), before+most, p.name)

		for _, conn := range conns {
			conn.Close()
		}
		testkit.Eventually(t, "the descriptors of "+p.name, func() bool { return len(descriptors(p.pid)) < before+20 })
	}
}
