package conformance

import (
	"fmt"
	"maps"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// A usage is what a plugin holds. Its tasks and heap are 0 unless it tells of them, as the SDK does.
type usage struct{ descriptors, threads, mappings, tasks, heap, memory int }

func (n *node) usage(inspect pluginpb.Ping_Inspect) usage {
	said, pid := n.inspect(inspect).GetUsage(), n.plugin.PID()
	u := usage{
		descriptors: len(n.process().descriptors()), threads: len(procfs.Threads(pid)), memory: int(procfs.Status(pid).RssAnon),
		tasks: int(said.GetTasks()), heap: int(said.GetHeapBytes()),
	}
	mappings, _ := procfs.Maps(pid)
	for _, m := range mappings {
		if m.Perms.Shared {
			u.mappings++
		}
	}
	return u
}

// leak describes how n has grown in proportion to so many rounds, which were the given number of
// laps. The thresholds allow for the few threads and mappings that a runtime adds, and for garbage
// where the plugin does not collect it on request.
func (n *node) leak(was usage, rounds, laps int) string {
	switch now := n.usage(pluginpb.Ping_INSPECT_COUNT); { // a collection would close forgotten sockets
	case now.descriptors-was.descriptors >= rounds/5:
		return fmt.Sprintf("from %d to %d descriptors", was.descriptors, now.descriptors)
	case now.threads-was.threads >= rounds*3/4:
		return fmt.Sprintf("from %d to %d threads", was.threads, now.threads)
	case now.mappings-was.mappings >= rounds/5:
		return fmt.Sprintf("from %d to %d shared mappings", was.mappings, now.mappings)
	case now.tasks-was.tasks >= rounds/5:
		return fmt.Sprintf("from %d to %d goroutines", was.tasks, now.tasks)
	}
	switch now := n.usage(pluginpb.Ping_INSPECT_COLLECT); {
	case now.heap-was.heap >= laps*128*kib:
		return fmt.Sprintf("from %d to %d KiB of live heap", was.heap/kib, now.heap/kib)
	case now.memory-was.memory >= 64*mib:
		return fmt.Sprintf("from %d to %d MiB of memory of its own", was.memory/mib, now.memory/mib)
	}
	return ""
}

// delayCollections makes Go plugins collect garbage rarely, since that hides a socket that nobody closes.
func (r *rig) delayCollections() {
	env := map[string]string{"GOGC": "off", "GOMEMLIMIT": "48MiB"}
	maps.Copy(env, r.Env)
	r.Env = env
}

// expectNoLeak repeats round and fails if one of the nodes grows with that. Pools
// and caches grow too at first, so growth counts only if it goes on for three times as long again.
func (r *rig) expectNoLeak(what string, need int, nodes []*node, round func(i int)) {
	done := 0
	next := func(int) {
		round(done)
		done++
	}
	was := map[*node]usage{}
	note := func() {
		for _, n := range nodes {
			was[n] = n.usage(pluginpb.Ping_INSPECT_COLLECT)
		}
	}
	leak := func(rounds, laps int) error {
		for _, n := range nodes {
			if grown := n.leak(was[n], rounds, laps); grown != "" {
				return fmt.Errorf("over %d %s %s went %s", rounds, what, n, grown)
			}
		}
		return nil
	}

	r.repeatExactly(4, next)
	note()
	rounds := r.repeat(need, next)
	if rounds < 20 { // too few to tell growth from noise
		return
	}
	for wait := time.Millisecond; ; wait *= 4 {
		grown := leak(rounds, 1)
		if grown == nil {
			break
		}
		if wait > watchTime {
			r.during = "while confirming that " + grown.Error() // what leaks may also spin, until nothing ends
			note()
			rounds = max(3*rounds, 100)
			for i := range rounds {
				next(i)
			}
			r.during = ""
			r.eventually(r.Grace, func() error { return leak(rounds, 3) })
			break
		}
		r.pause(wait)
	}
}
