// Command kvhaul-plugin-tcp is the tcp transport. A kvhaul host starts it.
package main

import (
	"github.com/kvhaul/kvhaul/plugins/tcp"
	"github.com/kvhaul/kvhaul/sdk"
)

func main() { sdk.Serve(tcp.Plugin()) }
