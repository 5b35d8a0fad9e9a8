// Command kvhaul-plugin-example is a complete transport that uses the public SDK alone. It runs over TCP, with an option
// of its own. For another kind of stream, replace listen and dial.
package main

import (
	"context"
	"net"
	"time"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/stream"
)

var options = struct {
	KeepAlive time.Duration `option:"keep_alive"`
}{KeepAlive: 15 * time.Second}

func main() {
	sdk.Serve(stream.Plugin("example", "1.0.0", stream.Network{Listen: listen, Dial: dial, Options: &options}))
}

func listen(address string) (net.Listener, error) {
	return (&net.ListenConfig{KeepAlive: options.KeepAlive}).Listen(context.Background(), "tcp", address)
}

func dial(ctx context.Context, address string) (net.Conn, error) {
	return (&net.Dialer{KeepAlive: options.KeepAlive}).DialContext(ctx, "tcp", address)
}
