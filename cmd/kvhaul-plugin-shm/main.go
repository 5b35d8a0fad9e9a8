// Command kvhaul-plugin-shm is the shm transport. A kvhaul host starts it.
package main

import (
	"github.com/kvhaul/kvhaul/plugins/shm"
	"github.com/kvhaul/kvhaul/sdk"
)

func main() { sdk.Serve(shm.Plugin()) }
