// Command kvhaul-plugin-nixl is the nixl transport. A kvhaul host starts it.
package main

import (
	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/sdk"
)

func main() { sdk.Serve(nixl.Plugin()) }
