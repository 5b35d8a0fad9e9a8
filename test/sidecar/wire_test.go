package sidecar

import (
	"bytes"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A middlebox passes connections on, keeps what comes back over them, and may change that. Both sides
// of it have valid TCP checksums.
type middlebox struct {
	mu      sync.Mutex
	capture []byte
	flips   int // how many more streams get a bit flipped at flipAt
	flipAt  int
}

func newMiddlebox(t *testing.T, on *machine, from, to string) *middlebox {
	var l net.Listener
	var err error
	on.within(func() { l, err = net.Listen("tcp", from) })
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	box := &middlebox{}
	go func() {
		for {
			near, err := l.Accept()
			if err != nil {
				return
			}
			var far net.Conn
			if on.within(func() { far, err = net.Dial("tcp", to) }); err != nil {
				near.Close()
				continue
			}
			go func() {
				_, _ = io.Copy(far, near)
				far.Close()
			}()
			go box.pass(far, near)
		}
	}()
	return box
}

func (box *middlebox) pass(from, to net.Conn) {
	defer to.Close()
	for at, buffer := 0, make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		box.mu.Lock()
		if box.flips > 0 && at <= box.flipAt && box.flipAt < at+n {
			box.flips--
			buffer[box.flipAt-at] ^= 1
		}
		box.capture, at = append(box.capture, buffer[:n]...), at+n
		box.mu.Unlock()
		if _, writeErr := to.Write(buffer[:n]); err != nil || writeErr != nil {
			return
		}
	}
}

func (box *middlebox) flip(streams, at int) {
	box.mu.Lock()
	defer box.mu.Unlock()
	box.flips, box.flipAt = streams, at
}

// saw reports whether a vector of n's cache has passed in the clear, and forgets what has passed.
func (box *middlebox) saw(n *node) bool {
	box.mu.Lock()
	defer box.mu.Unlock()
	middle := box.capture[len(box.capture)/2:][:16]
	box.capture = nil
	return bytes.Contains(n.Arena(), middle)
}

func TestPayloadBetweenMachinesCanBeNeitherReadNorChanged(t *testing.T) {
	t.Parallel()
	if !withMachines(t) {
		return
	}
	here, there := newMachine(t), newMachine(t)
	join(here, there, 0)
	tcp := func(options object) []object { return []object{{"name": "tcp", "options": options}} }
	ports := object{"port": 5700, "advertise_port": 5800}
	producer := there.configure(object{"listen": "10.0.0.2:5600", "transports": tcp(ports)}).start()
	box := newMiddlebox(t, there, "10.0.0.2:5800", "10.0.0.2:5700")
	consumer := func(options object) *node { return here.configure(object{"transports": tcp(options)}).start() }

	for _, options := range []object{{}, {"encrypt": false}} {
		move(producer, consumer(options), "r")
		assert.False(t, box.saw(producer), options)
	}

	box.flip(1, 5000)
	mended := consumer(object{})
	move(producer, mended, "flipped once")
	assert.Contains(t, mended.Log(), "changes bytes, so they are read again")

	box.flip(1000, 5000)
	assert.Equal(t, "corrupt", consumer(object{}).pull("r", producer.offer("always flipped")).Code)
	assert.Equal(t, "abandoned", producer.event().Code)

	box.flip(0, 0)
	box.saw(producer)
	ports["encrypt"] = false
	producer.reload(object{"transports": tcp(ports)})
	move(producer, consumer(object{"encrypt": false}), "in the clear")
	assert.True(t, box.saw(producer), "both sides have turned encryption off")
}
