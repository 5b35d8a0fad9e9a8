package sidecar

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAddressesThatMeanSomethingElseToThePeer(t *testing.T) {
	t.Parallel()
	if !withMachines(t, "ip address add fe80::1/64 dev one nodad") {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	there.sh("ip link add p1 type veth peer name c1 netns %s; ip address add fe80::1/64 dev p1 nodad; ip link set p1 up", here.pid)
	here.sh("ip address add fe80::2/64 dev c1 nodad; ip link set c1 up")
	there.setHosts("127.0.1.1 prefill both", "10.0.0.2 good misplaced")
	here.setHosts("10.0.0.2 prefill good", "127.0.1.1 both misplaced")
	consumer := here.configure(object{"listen": "0.0.0.0:5600", "advertise": "10.0.0.1"}).start()
	neighbour := there.configure(only("tcp")).start()

	for _, c := range []struct {
		settings         object
		warning, failure string // patterns; "" for none
	}{
		{object{"listen": "[fe80::1%p1]:0"}, `listen is .*link-local`, `link-local`},
		{object{"listen": "[::]:0", "advertise": "fe80::1%p1"}, `advertise is .*link-local`, `link-local`},
		{
			object{"listen": "10.0.0.2:0", "transports": []object{{"name": "tcp", "options": object{"interfaces": "fe80::1%p1"}}}},
			`interfaces has fe80::1%p1, which is link-local`, `link-local`,
		},
		{object{"listen": "prefill:0"}, `listen is .*loopback address 127.0.1.1`, `address is loopback`},
		{object{"listen": ":0", "advertise": "both"}, `advertise is .*loopback address 127.0.1.1`, `name is loopback`},
		{object{"listen": ":5600", "advertise": "both"}, `advertise is .*loopback address 127.0.1.1`, `leads to this very host.*loopback`},
		{object{"listen": ":0", "advertise": "prefill"}, `advertise is .*loopback address 127.0.1.1`, ``},
		{object{"listen": ":0", "advertise": "misplaced"}, ``, `name is loopback`},
		{object{"listen": "localhost:0"}, `there is a secret, but listen is .*loopback`, `address is loopback`},
		{object{"listen": "good:0"}, ``, ``},
	} {
		producer := there.configure(c.settings)
		_, findings := producer.doctor()
		producer.start()
		move(producer, neighbour, "on the same machine")

		if c.warning == "" {
			assert.Regexp(t, "^pass", findings["reach"])
			assert.Empty(t, producer.status().Warnings)
		} else {
			assert.Regexp(t, "^warn: .*"+c.warning, findings["reach"])
			assert.Regexp(t, c.warning, producer.Log())
			if c.settings["transports"] == nil {
				assert.Regexp(t, c.warning, strings.Join(producer.status().Warnings, "\n"))
			}
		}
		event := consumer.pull("r", producer.offer("r"))
		assert.Equal(t, c.failure == "", event.OK(), "%v: %+v", c.settings, event)
		assert.Regexp(t, c.failure, event.Cause, c.settings)
	}
}
