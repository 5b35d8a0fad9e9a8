// Command kvhaul-plugin-nixl is the transport plugin that reads through NIXL.
// A kvhaul host starts it.
package main

import (
	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/sdk"
)

func main() {
	sdk.Serve(sdk.Plugin{Name: "nixl", Version: "0.1.0", Open: nixl.Open})
}
