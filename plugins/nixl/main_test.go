package nixl_test

import (
	"fmt"
	"os"
	"testing"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

func TestMain(m *testing.M) {
	if os.Getenv(directVariable) != "" {
		if err := runDirect(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	os.Exit(nixltest.Run(m))
}
