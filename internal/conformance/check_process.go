package conformance

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

var processChecks = []Check{
	{Name: "leaks", run: checkLeaks,
		Rule: "Dialing, reading and closing in a loop leaves no descriptors, mappings, threads or memory on either side."},
	{Name: "idle", run: checkIdle,
		Rule: "With a connection open and nothing to read, a plugin uses less than a tenth of a core."},
	{Name: "exit-on-close", run: checkExitOnClose,
		Rule: "A plugin exits with status 0 when its host ends the session, also while peers are connected."},
	{Name: "exit-with-host", run: checkExitWithHost,
		Rule: "A plugin exits when its standard input ends, which means that its host has died."},
	{Name: "no-child", run: checkNoChild,
		Rule: "A plugin starts no other process."},
	{Name: "no-file", run: checkNoFile,
		Rule: "A plugin that is killed leaves no file, socket or shared memory segment."},
}

func checkLeaks(r *rig) {
	first := r.pair(mib)
	first.hangUp()
	reader, source := first.reader, first.source
	// cycle makes fewer rounds on a backend that is slow to dial, but enough to tell a trend.
	cycle := func(least, most int) (rounds int) {
		for began := time.Now(); rounds < least || rounds < most && time.Since(began) < time.Second; rounds++ {
			c := reader.dial(source)
			c.mustRead()
			c.hangUp()
		}
		return rounds
	}
	cycle(10, 10) // for pools and caches to fill
	before := map[*node]usage{reader: reader.process().usage(), source: source.process().usage()}
	rounds := cycle(50, 200)
	r.eventually(r.Grace, func() error {
		for _, n := range []*node{reader, source} {
			if leak := before[n].leak(n.process().usage(), rounds); leak != "" {
				return fmt.Errorf("over %d connections %s went %s", rounds, n, leak)
			}
		}
		return nil
	})
}

// leak describes growth in proportion to the number of connections. The thresholds allow for the
// few threads and mappings that a runtime adds, and for tens of megabytes of uncollected garbage.
func (u usage) leak(now usage, rounds int) string {
	switch {
	case now.descriptors-u.descriptors >= rounds/2:
		return fmt.Sprintf("from %d to %d descriptors", u.descriptors, now.descriptors)
	case now.threads-u.threads >= rounds*3/4:
		return fmt.Sprintf("from %d to %d threads", u.threads, now.threads)
	case now.mappings-u.mappings >= rounds/2:
		return fmt.Sprintf("from %d to %d shared mappings", u.mappings, now.mappings)
	case now.memory-u.memory >= 64*mib:
		return fmt.Sprintf("from %d to %d MiB of memory of its own", u.memory/mib, now.memory/mib)
	}
	return ""
}

func checkIdle(r *rig) {
	const window, looks = 400 * time.Millisecond, 8
	c := r.pair(mib)
	c.mustRead()
	nodes := []*node{c.reader, c.source}

	// One quiet window is enough, since a backend may poll for a while after its last read.
	r.eventually(r.Grace, func() error {
		var before [2]time.Duration
		var slept [2]bool
		began := time.Now()
		for i, n := range nodes {
			before[i] = n.process().stat().CPU
		}
		for range looks {
			r.pause(window / looks)
			for i, n := range nodes {
				slept[i] = slept[i] || !n.process().hasThread("R")
			}
		}
		for i, n := range nodes {
			// On a busy machine a spinning thread gets little CPU time, but it is always runnable.
			if share := float64(n.process().stat().CPU-before[i]) / float64(time.Since(began)); share >= 0.1 || !slept[i] {
				return fmt.Errorf("%s keeps running with nothing to do (%.0f%% of a core)", n, 100*share)
			}
		}
		return nil
	})
}

// mutualReaders returns two plugins that have each read from the other.
func (r *rig) mutualReaders() []*node {
	nodes := r.start(r.dense("peer 1", 2*mib, mib), r.dense("peer 2", 2*mib, mib))
	for i, n := range nodes {
		n.dial(nodes[1-i]).fill(n.blanks[0]).mustSucceed()
	}
	return nodes
}

func checkExitOnClose(r *rig) {
	for _, n := range r.mutualReaders() {
		n.exitsAfter(n.plugin.Finish, "its session ended")
		if cause := n.plugin.Cause(); !strings.HasPrefix(cause, "exit status 0") {
			r.failf("%s did not close cleanly: %s", n, cause)
		}
	}
}

func checkExitWithHost(r *rig) {
	n := r.mutualReaders()[0]
	n.exitsAfter(n.plugin.CloseStdin, "its standard input ended")
}

func (n *node) exitsAfter(act func(), event string) {
	n.mayExit.Store(true)
	act()
	if !n.rig.within(n.rig.Grace, n.plugin.Exited(), n.String()+" to exit") {
		n.rig.failf("%s still ran %s after %s", n, n.rig.Grace, event)
	}
	n.kill()
}

func checkNoChild(r *rig) {
	r.mutualReaders()
	// Short-lived children, such as a command that a library runs at startup, do no harm.
	r.eventually(r.Grace, func() error {
		if others := r.descendants(); len(others) > 0 {
			return fmt.Errorf("it started process %d (%s), which runs", others[0], others[0].stat().Name)
		}
		return nil
	})
}

// markVariable lets us find a plugin's descendants after they have left its process group.
const markVariable = "KVHAUL_CONFORM"

// descendants returns the live processes that the rig's plugins have started.
func (r *rig) descendants() (found []process) {
	if len(r.nodes) == 0 {
		return nil
	}
	startTicks := slices.MinFunc(r.nodes, func(a, b *node) int { return a.startTicks - b.startTicks }).startTicks
	isPlugin := func(p process) bool {
		return slices.ContainsFunc(r.nodes, func(n *node) bool { return n.process() == p && !closed(n.plugin.Exited()) })
	}
	for _, pid := range procfs.Processes() {
		p := process(pid)
		s := p.stat()
		if s.Born < startTicks || s.State == 'Z' || s.State == 'X' || isPlugin(p) {
			continue
		}
		if isPlugin(process(s.Parent)) || isPlugin(process(s.Group)) || procfs.HasVariable(pid, markVariable+"="+r.mark) {
			found = append(found, p)
		}
	}
	return found
}

func (r *rig) killDescendants() {
	for _, p := range r.descendants() {
		_ = syscall.Kill(int(p), syscall.SIGKILL) // it may have ended by itself
	}
}

func checkNoFile(r *rig) {
	began := time.Now().Add(-20 * time.Millisecond) // files get their times from a coarse clock
	nodes := r.mutualReaders()

	// Other programs make files too, so outside the plugins' own TMPDIR only those that they hold count.
	var held, left []string
	for _, n := range nodes {
		held = append(held, n.process().writtenFiles()...)
		n.mayExit.Store(true)
	}
	for _, n := range nodes {
		n.kill()
	}
	for _, n := range nodes {
		left = append(left, n.process().sysvSegments(began)...)
	}
	left = append(left, slices.DeleteFunc(held, func(path string) bool { return !madeSince(path, began) })...)
	entries, err := os.ReadDir(r.temp)
	if !errors.Is(err, os.ErrNotExist) {
		r.must(err)
	}
	for _, entry := range entries {
		left = append(left, filepath.Join(r.temp, entry.Name()))
	}
	if slices.Sort(left); len(left) > 0 {
		r.failf("it left %s", strings.Join(slices.Compact(left), ", "))
	}
}
