package sidecar

import (
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestACrowdShedsTheConnectionWithTheLeastClaim(t *testing.T) {
	c := &crowd{limit: 3, members: map[net.Conn]member{}}
	arrive := func(then http.ConnState) (conn, shed net.Conn) {
		conn = new(net.UnixConn)
		shed = c.update(conn, http.StateNew)
		c.update(conn, then)
		return conn, shed
	}
	arrive(http.StateClosed)
	polling, _ := arrive(http.StateActive)
	idle, _ := arrive(http.StateIdle)
	silent := new(net.UnixConn)
	assert.Nil(t, c.update(silent, http.StateNew))

	for _, want := range []net.Conn{silent, idle, polling} {
		_, shed := arrive(http.StateActive)
		assert.Same(t, want, shed)
		c.update(shed, http.StateIdle) // its goroutine may not have noticed yet
		assert.Len(t, c.members, 3)
	}
}
