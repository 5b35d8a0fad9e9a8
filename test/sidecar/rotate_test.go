package sidecar

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testkit"
)

func secretFile(t *testing.T, secret string) string {
	path := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(path, []byte(secret+"\n"), 0o600))
	return path
}

func TestARotation(t *testing.T) {
	t.Parallel()
	old, fresh := secretFile(t, secret), secretFile(t, secret+"-2")
	a, b := start(t, object{"secret_file": old}), start(t, object{"secret_file": old})
	left, halfway := start(t, object{"secret_file": old}), start(t, object{"secret_file": old, "other_secret_files": []string{fresh}})
	move(a, left, "opens a link")
	move(left, a, "and one the other way")
	held, pids := a.offer("held"), a.pids()
	require.NoError(t, b.Hold(t.Context(), api.Hold{ID: "held", Tickets: []api.Ticket{held}}))

	for _, files := range [][]string{{old, fresh}, {fresh, old}, {fresh}} {
		for _, n := range []*node{a, b} {
			n.reload(object{"secret_file": files[0], "other_secret_files": files[1:]})
			move(a, b, "there")
			move(b, a, "back")
		}
	}
	a.fill("held")
	assert.True(t, b.pull("held", held).OK())
	assert.True(t, a.event().OK())
	assert.NotEqual(t, pids, a.pids(), "the plugins have new keys")

	ticket := a.offer("r")
	for _, outsider := range []*node{left, halfway} {
		assert.Equal(t, "unauthorized", outsider.pull("r", ticket).Code)
		assert.True(t, outsider.untouched())
		assert.Equal(t, "unauthorized", a.pull("s", outsider.offer("s")).Code)
	}
}

func TestThePeersOfADroppedSecretLearnNoKeyOfANewTransport(t *testing.T) {
	t.Parallel()
	old, fresh := secretFile(t, secret), secretFile(t, secret+"-2")
	n := start(t, object{"secret_file": fresh, "other_secret_files": []string{old}, "transports": []string{"tcp"}})
	n.edit(object{"other_secret_files": []string{}, "transports": []string{"shm"}})
	_, err := n.Reload(t.Context())
	assert.ErrorContains(t, err, "make two of it")
	n.reload(only("tcp"))
	n.reload(only("shm"))
}

func TestAReloadNarrowsTheAllowedNetworks(t *testing.T) {
	t.Parallel()
	producer, consumer := start(t, nil), start(t, nil)
	move(producer, consumer, "opens a link")
	consumer.reload(object{"allowed_networks": []string{"127.0.0.2/32"}})
	assert.Equal(t, "unauthorized", consumer.pull("r", producer.offer("r")).Code)
}

func TestAPluginWhoseKeyIsOutDoesNotWaitForItsOffers(t *testing.T) {
	t.Parallel()
	old, fresh := secretFile(t, secret), secretFile(t, secret+"-2")
	settings := object{"secret_file": fresh, "other_secret_files": []string{old}, "timeouts": object{"stall": "2s", "pull": "1h", "hold": "1h"}}
	producer, consumer := start(t, settings), start(t, settings)
	ticket, pids := producer.offer("held"), producer.pids()
	require.NoError(t, consumer.Hold(t.Context(), api.Hold{ID: "held", Tickets: []api.Ticket{ticket}}))
	testkit.Eventually(t, "the claim", func() bool { return consumer.requests()[0].Phase == "held" })
	producer.reload(object{"other_secret_files": []string{}})
	for _, pid := range pids {
		awaitEnd(t, pid)
	}
	assert.True(t, consumer.pull("held", ticket).OK())
}
