package sidecar

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

const secret = "correct-horse-battery-staple"

func (n *node) withSecret(secret string) *node {
	n.env = []string{"KVHAUL_SECRET=" + secret}
	return n
}

func TestSecrets(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte("\uFEFF"+secret+"\r\n"), 0o600))
	producer := start(t, object{"secret_file": file})
	friend := configure(t, nil).withSecret(secret).start()
	strangers := []*node{start(t, nil), configure(t, nil).withSecret(secret + "!").start()}

	ticket := producer.offer("r")
	for _, stranger := range strangers {
		assert.Equal(t, "unauthorized", stranger.pull("r", ticket).Code)
		assert.True(t, stranger.untouched())
	}
	assert.True(t, friend.pull("r", ticket).OK(), "strangers cannot spend a ticket")
	assert.Equal(t, "lease_expired", friend.pull("r", ticket).Code)
	assert.Equal(t, "unauthorized", friend.pull("s", strangers[0].offer("s")).Code)

	old, err := tls.Dial("tcp", ticket.Address, &tls.Config{InsecureSkipVerify: true, MaxVersion: tls.VersionTLS12})
	if !assert.ErrorContains(t, err, "protocol version") && err == nil {
		old.Close()
	}

	for _, plugin := range friend.status().Transports {
		environment, err := os.ReadFile(fmt.Sprintf("/proc/%d/environ", plugin.PID))
		require.NoError(t, err)
		assert.False(t, strings.Contains(string(environment), secret), "%s was given the secret", plugin.Name)
	}
	for _, n := range append(strangers, producer, friend) {
		_, metrics := n.get("/metrics")
		_, status, _ := n.run("status", "--json")
		require.NoError(t, n.stdin.Close())
		n.exitCode()
		for _, shown := range []string{metrics, status, n.Log()} {
			assert.NotEmpty(t, shown)
			assert.NotContains(t, shown, secret)
			assert.NotContains(t, shown, ticket.Key)
		}
	}
}

func TestAllowedNetworks(t *testing.T) {
	t.Parallel()
	consumer := start(t, object{"allowed_networks": []string{"127.0.0.1/32"}})
	outside, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)})
	require.NoError(t, err)
	defer outside.Close()
	port := outside.Addr().(*net.TCPAddr).Port

	for _, spelling := range []string{"127.0.0.2", "[::ffff:127.0.0.2]"} {
		event := consumer.pull("r", api.Ticket{Address: fmt.Sprintf("%s:%d", spelling, port), Key: strings.Repeat("0", 32)})
		assert.Equal(t, "unauthorized", event.Code)
		assert.Contains(t, event.Cause, "allowed_networks")
	}
	require.NoError(t, outside.SetDeadline(time.Now().Add(20*time.Millisecond)))
	_, err = outside.Accept()
	assert.True(t, errors.Is(err, os.ErrDeadlineExceeded), "the address was dialled")

	move(start(t, nil), consumer, "inside")
}

// asUser has the node run as another user, from a copy of the programs that this user can reach.
func (n *node) asUser(uid string) *node {
	if _, err := exec.LookPath("setpriv"); err != nil || os.Getuid() != 0 {
		n.t.Skip("this test needs root and setpriv, to run a host as another user")
	}
	built := program(n.t)
	testkit.Run(n.t, "cp", built, built+"-plugin-shm", built+"-plugin-tcp", n.files.Dir)
	testkit.Run(n.t, "chown", "-R", uid, n.files.Dir)
	n.program, n.wrapper = filepath.Join(n.files.Dir, "kvhaul"), []string{"setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"}
	return n
}

func TestWithoutASecretAHostDealsOnlyWithItsOwnUser(t *testing.T) {
	t.Parallel()
	ours, theirs := start(t, nil), configure(t, nil).asUser("4242").start()
	for _, way := range [][2]*node{{ours, theirs}, {theirs, ours}} {
		event := way[1].pull("r", way[0].offer("unread"))
		assert.Equal(t, "unauthorized", event.Code)
		assert.Regexp(t, `runs as user (0 and this host as user 4242|4242 and this host as user 0)`, event.Cause)
		assert.True(t, way[1].untouched())
	}
	move(configure(t, nil).asUser("4242").start(), theirs, "the same user")
	move(configure(t, nil).withSecret(secret).start(), configure(t, nil).withSecret(secret).asUser("4242").start(), "a secret")
}
