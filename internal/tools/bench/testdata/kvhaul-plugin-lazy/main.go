// Command kvhaul-plugin-lazy is the shm transport with a flaw: after its first read it reports
// success and copies nothing. It would be the fastest transport of all if nobody checked.
package main

import (
	"context"
	"sync/atomic"

	"github.com/kvhaul/kvhaul/plugins/shm"
	"github.com/kvhaul/kvhaul/sdk"
)

type transport struct{ sdk.Transport }

func (t transport) Dial(ctx context.Context, address []byte) (sdk.Conn, error) {
	c, err := t.Transport.Dial(ctx, address)
	return &conn{Conn: c}, err
}

type conn struct {
	sdk.Conn
	used atomic.Bool
}

func (c *conn) Read(ctx context.Context, plan sdk.Plan) error {
	if c.used.Swap(true) {
		return nil
	}
	return c.Conn.Read(ctx, plan)
}

func main() {
	sdk.Serve(sdk.Plugin{Name: "lazy", Version: "1", Open: func(ctx context.Context, env sdk.Env) (sdk.Transport, error) {
		t, err := shm.Plugin().Open(ctx, env)
		return transport{t}, err
	}})
}
