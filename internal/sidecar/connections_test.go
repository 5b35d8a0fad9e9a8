package sidecar

import (
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestConnLimiterEvictsTheLowestPriority(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &connLimiter{limit: 4, conns: map[net.Conn]trackedConn{}}
		arrive := func(then http.ConnState) (conn, evicted net.Conn) {
			time.Sleep(evictionGrace)
			conn = new(net.UnixConn)
			evicted, admitted := c.admit(conn)
			assert.True(t, admitted)
			if then != http.StateNew {
				c.track(conn, then)
			}
			return conn, evicted
		}
		arrive(http.StateClosed)
		polling, _ := arrive(http.StateActive)
		idle, _ := arrive(http.StateIdle)
		stalled, _ := arrive(stateSending)
		silent, evicted := arrive(http.StateNew)
		assert.Nil(t, evicted)

		for _, want := range []net.Conn{stalled, silent, idle, polling} {
			_, evicted := arrive(http.StateActive)
			assert.Same(t, want, evicted)
			c.track(evicted, http.StateIdle) // its goroutine may not have noticed yet
			assert.Len(t, c.conns, 4)
		}

		arrive(http.StateNew)
		_, admitted := c.admit(new(net.UnixConn))
		assert.False(t, admitted, "the last one has had no time to speak")
	})
}
