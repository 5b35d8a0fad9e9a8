// Package tcp is the transport that works between any two machines. Package stream does all the work.
package tcp

import (
	"context"
	"net"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/stream"
)

// Plugin returns the transport, for [sdk.Serve].
func Plugin() sdk.Plugin {
	return stream.Plugin("tcp", "2.0.0", stream.Network{
		Listen: func(address string) (net.Listener, error) { return net.Listen("tcp", address) },
		Dial: func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		},
	})
}
