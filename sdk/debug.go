package sdk

import (
	"fmt"
	"os"
	"strings"

	"github.com/kvhaul/kvhaul/internal/plugin/attach"
)

// inherited is what a plugin gets from its host as it starts.
type inherited struct {
	stdin, stdout *os.File
	// descriptor returns our own number for a descriptor that the host names.
	descriptor func(named uint32) uintptr
}

func fromParent() inherited {
	return inherited{os.Stdin, os.Stdout, func(named uint32) uintptr { return uintptr(named) }}
}

// debugSocket returns the argument of --debug. A host starts a plugin with no arguments.
func debugSocket(args []string) string {
	if len(args) == 2 && strings.TrimLeft(args[0], "-") == "debug" {
		return args[1]
	}
	return ""
}

// awaitHost waits until a host or the conformance suite attaches, and takes from it what a child would have inherited.
// Standard error stays ours, so that the log and any panic show in the debugger's terminal.
func awaitHost(socket string) inherited {
	descriptors, err := attach.Accept(socket, func() {
		fmt.Fprintf(os.Stderr, "Waiting at %s. Give that as the transport's path in a host's config, or to `kvhaul conform --attach`.\n", socket)
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, "--debug:", err)
		os.Exit(2)
	}
	return inherited{os.NewFile(descriptors[0], "stdin"), os.NewFile(descriptors[1], "stdout"), func(named uint32) uintptr {
		if int(named) >= len(descriptors) {
			return ^uintptr(0)
		}
		return descriptors[named]
	}}
}
