package nixl

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/kvhaul/kvhaul/sdk"
)

// options are the operator's settings, which docs/nixl.md describes.
type options struct {
	Library     string            `option:"library"`
	Backend     string            `option:"backend"`
	Params      map[string]string `option:"params"`
	Devices     []string          `option:"devices"`
	Near        string            `option:"near"`
	RequireRDMA bool              `option:"require_rdma"`
	AnyVersion  bool              `option:"any_version"`
	Window      int               `option:"window"`
	Parallel    int               `option:"parallel"`
}

var pciAddress = regexp.MustCompile(`(?i)^[\da-f]{4,8}:[\da-f]{2}:[\da-f]{2}\.\d$`)

func decodeOptions(given *sdk.Options) (options, error) {
	o := options{Backend: backendUCX, Window: 256, Parallel: 2}
	if err := given.Decode(&o); err != nil {
		return o, err
	}
	o.Backend = strings.ToUpper(o.Backend)
	switch {
	case o.Window < 1 || o.Window > 65536:
		return o, fmt.Errorf("option window is %d, and must be from 1 to 65536", o.Window)
	case o.Parallel < 1 || o.Parallel > 64:
		return o, fmt.Errorf("option parallel is %d, and must be from 1 to 64", o.Parallel)
	case o.Near != "" && !pciAddress.MatchString(o.Near):
		return o, fmt.Errorf("option near is %q, and must be a PCI address such as 0000:1b:00.0", o.Near)
	case o.Backend == backendMooncake:
		return o, errors.New("NIXL's Mooncake backend reports a transfer that timed out as done, so it could corrupt the cache: use another")
	case o.Backend != backendUCX && o.RequireRDMA:
		return o, fmt.Errorf("option require_rdma needs the UCX backend: %s does not say what carries its data", o.Backend)
	case o.Backend != backendUCX && len(o.Devices) > 0:
		return o, fmt.Errorf("option devices is for the UCX backend: choose those of %s with params", o.Backend)
	case o.Backend == backendUCX && o.Params["ucx_error_handling_mode"] == "none":
		return o, errors.New("the parameter ucx_error_handling_mode must stay peer, or a peer's death would abort this plugin")
	}
	return o, nil
}

// oneWorker reports whether the backend is UCX with a single worker. Each peer
// then has one endpoint, whose failure is that of all transfers from the peer.
func (o options) oneWorker() bool {
	atMost := func(param string, limit int) bool {
		text, given := o.Params[param]
		n, err := strconv.Atoi(text)
		return !given || err == nil && n <= limit
	}
	return o.Backend == backendUCX && atMost("num_workers", 1) && atMost("num_threads", 0)
}
