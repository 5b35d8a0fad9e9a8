package nixl

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
)

// The backends that need special care, in upper case as in options and addresses.
const (
	backendUCX       = "UCX"
	backendUCCL      = "UCCL"
	backendMooncake  = "MOONCAKE"
	backendLibfabric = "LIBFABRIC"
)

// libfabricAgents is how many agents one LIBFABRIC agent can load in its whole life, itself included. Unloading
// one does not make room for another.
const libfabricAgents = 256

func (t *transport) startBackend(agent *capi.Agent) error {
	have, err := agent.Backends()
	if err != nil {
		return err
	}
	i := slices.IndexFunc(have, func(name string) bool { return strings.EqualFold(name, t.options.Backend) })
	if i < 0 {
		return fmt.Errorf("the NIXL at %s has no %s backend, only [%s]. It looks in NIXL_PLUGIN_DIR, or else in the folder plugins "+
			"beside libnixl.so. %s", t.lib.Path, t.options.Backend, strings.Join(have, ", "), howToGetIt)
	}
	params := map[string]string{}
	if t.options.Backend == backendUCCL {
		params["in_python"] = "false" // or it takes the lock of an interpreter that is not there
	}
	maps.Copy(params, t.options.Params)
	if err := agent.StartBackend(have[i], params); err != nil {
		advice := "check the options params and devices, and NIXL's lines in the log"
		if t.options.RequireRDMA {
			advice = "require_rdma is set, so check that ibv_devinfo shows an active device"
		}
		return fmt.Errorf("NIXL's %s backend did not start (%s): %w", have[i], advice, t.explain(err))
	}
	return nil
}

// progressIdle is how long the source's progress thread sleeps when it has nothing to do. With UCX, traffic wakes
// it sooner. With LIBFABRIC nothing does, so every handshake and all progress on the source wait that long.
func (o options) progressIdle() time.Duration {
	if o.Backend == backendUCX {
		return 100 * time.Millisecond
	}
	return 100 * time.Microsecond
}

// loadsOnce reports whether a peer can be loaded only once in an agent's life. A LIBFABRIC source
// answers the handshake of each name once, and a second would wait for a minute and fail.
func (o options) loadsOnce() bool { return o.Backend == backendLibfabric }

// checkCanLoad returns an error if the agent cannot be loaded, with a backend that loads each peer only once. It
// then also has the plugin ask for a restart, after which we have a new name and can load every peer again. The
// caller holds t.mu.
func (t *transport) checkCanLoad(agent string) (err error) {
	switch {
	case t.loaded[agent]:
		err = fmt.Errorf("%s has lost its connection to a peer, and cannot connect again under the same name", t.options.Backend)
	case len(t.loaded)+t.failedLoads >= libfabricAgents-1:
		err = fmt.Errorf("%s has used up its %d slots for agents", t.options.Backend, libfabricAgents)
	default:
		return nil
	}
	t.spent.Store(&err)
	return err
}

func (t *transport) Health() error {
	if err := t.spent.Load(); err != nil {
		return *err
	}
	return nil
}
