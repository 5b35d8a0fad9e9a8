// Package shm is the transport between hosts on one machine.
//
// The producer's plugin hands out its arena's descriptor over an abstract unix socket, which
// leaves no file behind. The consumer's plugin maps it read-only and copies each byte once.
// After that the socket carries nothing, and its end tells each side that the other has gone.
package shm

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"runtime"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	sliceBytes   = 1 << 20
	maxThreads   = 256
	grantTimeout = 5 * time.Second
)

// Plugin returns the transport, for [sdk.Serve].
func Plugin() sdk.Plugin {
	return sdk.Plugin{Name: "shm", Version: "1.0.0", LocalOnly: true, AnyRegion: true, Open: open}
}

type options struct {
	Threads     int  `option:"threads"`
	NonTemporal bool `option:"non_temporal"`
}

type transport struct {
	options
	regions []sdk.Region
	address address
	server  *gate.Server
	pool    *gate.Pool
}

func open(_ context.Context, env sdk.Env) (sdk.Transport, error) {
	t := &transport{
		options: options{Threads: min(runtime.GOMAXPROCS(0), 8), NonTemporal: true},
		regions: env.Regions,
		pool:    gate.NewPool(cmp.Or(env.Logger, hclog.NewNullLogger()).Warn),
	}
	if err := env.Options.Decode(&t.options); err != nil {
		return nil, err
	}
	if t.Threads < 1 || t.Threads > maxThreads {
		return nil, fmt.Errorf("option threads is %d, and must be from 1 to %d", t.Threads, maxThreads)
	}
	t.NonTemporal = t.NonTemporal && canStream

	key := gate.NewKey()
	t.address = address{Version: version, location: localLocation(), Socket: socketPrefix + rand.Text(), Key: key[:]}
	listener, err := net.Listen("unix", t.address.Socket)
	if err != nil {
		return nil, err
	}
	t.server = t.pool.Serve(listener, key, func(c net.Conn) { t.serve(c.(*net.UnixConn)) })
	return t, nil
}

// serve sends our regions to a peer that has proven the key. It then keeps the socket open, so that the peer
// notices when this process ends.
func (t *transport) serve(c *net.UnixConn) {
	if c.SetWriteDeadline(time.Now().Add(grantTimeout)) == nil && sendGrant(c, t.regions) == nil {
		awaitEnd(c)
	}
}

// awaitEnd returns when c is closed at either end, or the peer breaks the protocol by sending data.
func awaitEnd(c net.Conn) { _, _ = c.Read(make([]byte, 1)) }

func (t *transport) Address() []byte {
	data, _ := json.Marshal(t.address) // strings and numbers cannot fail
	return data
}

func (t *transport) Limits() sdk.Limits {
	return sdk.Limits{SliceBytes: sliceBytes, Parallel: t.Threads}
}

func (t *transport) Describe() string {
	line := fmt.Sprintf("%d threads, portable copy", t.Threads)
	if t.NonTemporal {
		line = fmt.Sprintf("%d threads, non-temporal AVX2 copy", t.Threads)
	}
	if shortage := t.pool.Describe(); shortage != "" {
		return shortage + "; " + line
	}
	return line
}

func (t *transport) Close() error { return t.server.Close() }
