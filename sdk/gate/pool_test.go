package gate_test

import (
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

func TestAnUnwillingConnectionGivesWayLast(t *testing.T) {
	pool := gate.NewPool(nil)
	idle := func(willing bool) func() bool {
		c, _ := net.Pipe()
		return pool.Idle(c, willing)
	}
	unwilling, willing := idle(false), idle(true)
	require.True(t, pool.MakeRoom())
	assert.Equal(t, []bool{true, false}, []bool{unwilling(), willing()})

	unwilling = idle(false)
	require.True(t, pool.MakeRoom())
	assert.False(t, unwilling())
	assert.False(t, pool.MakeRoom())
	assert.True(t, idle(false)(), "a recent shortage closes only the willing")
}

func TestTheProofNeedsNoBufferAndNoListenerThatSpeaksFirst(t *testing.T) {
	key := gate.NewKey()
	dialer, listener := net.Pipe()
	sessions := make(chan gate.Key)
	go func() {
		session, _ := key.Accept(&shy{Conn: listener})
		sessions <- session
	}()
	session, err := key.AnswerSession(dialer)
	require.NoError(t, err)
	assert.Equal(t, session, <-sessions)
	assert.NotZero(t, session)
}

// shy can write only once the other end has, like a QUIC stream that is being accepted.
type shy struct {
	net.Conn
	first []byte
}

func (c *shy) Write(p []byte) (int, error) {
	if c.first == nil {
		c.first = make([]byte, 1)
		if _, err := c.Conn.Read(c.first); err != nil {
			return 0, err
		}
	}
	return c.Conn.Write(p)
}

func (c *shy) Read(p []byte) (int, error) {
	if n := copy(p, c.first); n > 0 {
		c.first = c.first[n:]
		return n, nil
	}
	return c.Conn.Read(p)
}
