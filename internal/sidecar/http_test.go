package sidecar

import (
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestConnLimiterEvictsTheLowestPriority(t *testing.T) {
	c := &connLimiter{limit: 3, conns: map[net.Conn]trackedConn{}}
	arrive := func(then http.ConnState) (conn, evicted net.Conn) {
		conn = new(net.UnixConn)
		evicted = c.update(conn, http.StateNew)
		c.update(conn, then)
		return conn, evicted
	}
	arrive(http.StateClosed)
	polling, _ := arrive(http.StateActive)
	idle, _ := arrive(http.StateIdle)
	silent := new(net.UnixConn)
	assert.Nil(t, c.update(silent, http.StateNew))

	for _, want := range []net.Conn{silent, idle, polling} {
		_, evicted := arrive(http.StateActive)
		assert.Same(t, want, evicted)
		c.update(evicted, http.StateIdle) // its goroutine may not have noticed yet
		assert.Len(t, c.conns, 3)
	}
}
