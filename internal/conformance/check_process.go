package conformance

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

var processChecks = []Check{
	{Name: "idle", run: checkIdle, Waivable: true,
		Rule: "With nothing to read, a plugin uses less than a tenth of a core, also after peers have died."},
	{Name: "idle-waiting", run: checkIdleWaiting, Waivable: true,
		Rule: "A plugin uses less than a tenth of a core while its reads and dials wait for a frozen peer."},
	{Name: "exit-on-close", run: checkExitOnClose,
		Rule: "A plugin exits with status 0 when its host ends the session, also while peers are connected and after they have died."},
	{Name: "close-frozen", run: checkCloseFrozen,
		Rule: "Closing a connection, or the whole plugin, waits for no frozen peer and no stranger, not even until a timeout."},
	{Name: "exit-with-host", run: checkExitWithHost,
		Rule: "A plugin exits when its standard input ends, which means that its host has died."},
	{Name: "no-child", run: checkNoChild,
		Rule: "A plugin starts no other process."},
	{Name: "no-file", run: checkNoFile,
		Rule: "A plugin that is killed leaves no file, socket or shared memory segment."},
}

func checkIdle(r *rig) {
	c := r.pair(mib)
	c.mustRead()
	r.expectIdle(c.reader, c.source)
	r.expectIdle(r.veteran())
}

func checkIdleWaiting(r *rig) {
	c := r.pair(16 * mib)
	reads := c.freezeSourceMidRead(c.reader.all())
	c.reader.startDial(c.source, c.source.plugin.Address)
	r.Grace = min(r.Grace, patience) // later, one that spins may have given up
	r.during = "with its source frozen"
	r.expectIdle(c.reader)
	c.source.thaw()
	r.settle(reads...)
}

// veteran returns a plugin that has been through every ordinary mishap, as a reader and as a source.
// A connection to a dead peer is still open. If the plugin has to be fenced on the way, it is a new one.
func (r *rig) veteran() *node {
	nodes := r.start(r.dense("the survivor", 24*mib, 8*mib), r.dense("the killed peer", 24*mib, 8*mib))
	n, peer := nodes[0], nodes[1]
	c, unused, closing := n.dial(peer), n.dial(peer), n.dial(peer)
	c.fill(n.blanks[0]).mustSucceed()
	closing.hangUp()
	garbage := n.startDial(peer, []byte{0xff})
	r.within(noticeTime, garbage.done, garbage.String())
	garbage.hangUp()
	for _, door := range n.doors() {
		r.knock(door).Close()
	}

	d := c.fill(n.blanks[0])
	d.awaitFirstByte()
	fenced := r.cancel(d)
	if !fenced {
		theirs := peer.dial(n).fill(peer.blanks[0])
		theirs.awaitFirstByte()
		reads := c.freezeSourceMidRead(n.blanks[0])
		n.startDial(peer, peer.plugin.Address).cancelDial()
		peer.killAndReserve()
		theirs.reclaim()
		fenced = r.endOrphanedReads(reads...) || r.endOrphanedReads(unused.fill(n.blanks[0]))
	}
	if fenced {
		return n.restart()
	}
	c.hangUp()
	return n
}

func (r *rig) expectIdle(nodes ...*node) {
	const window, looks = 400 * time.Millisecond, 8

	// One quiet window is enough, since a backend may poll for a while after its last read.
	r.eventually(r.Grace, func() error {
		before, slept := make([]time.Duration, len(nodes)), make([]bool, len(nodes))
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
	unused := r.start(r.source("the unused source", mib))
	for _, n := range slices.Concat(unused, r.mutualReaders(), []*node{r.veteran()}) {
		n.closesCleanly("its session ended")
	}
}

func (n *node) closesCleanly(event string) {
	n.exitsAfter(n.plugin.Finish, event)
	if cause := n.plugin.Cause(); !strings.HasPrefix(cause, "exit status 0") && !n.attached {
		n.rig.failf("%s did not close cleanly: %s", n, cause)
	}
}

// closeTime is how long a plugin may sleep as it closes. A timeout that it would wait for is longer.
const closeTime = 1500 * time.Millisecond

func checkCloseFrozen(r *rig) {
	nodes := r.start(r.dense("the closing peer", 9*mib, 8*mib), r.dense("the frozen peer", 17*mib, mib))
	n, frozen := nodes[0], nodes[1]
	used, unused := n.dial(frozen), n.dial(frozen)
	used.fill(n.blanks[0]).mustSucceed()
	reads, _ := frozen.freezeWhileOwed(n, frozen.dialOne)

	used.hangUp()
	unused.hangUp()
	limit := min(r.Grace, closeTime)
	if sleepWithout(limit, func() bool { return n.inspect(pluginpb.Ping_INSPECT_COUNT).GetUsage().GetConnections() == 0 }, n) {
		r.failf("%s has slept for %s, and not closed its connections to a frozen peer", n, limit)
	}
	for _, door := range n.doors() {
		r.knock(door)
	}
	n.settleDown()
	n.mayExit.Store(true)
	n.plugin.Finish()
	if sleepWithout(limit, func() bool { return closed(n.plugin.Exited()) }, n) {
		r.failf("%s still ran, and had slept for %s, after its session ended with a frozen reader and a silent stranger connected", n, limit)
	}
	n.closesCleanly("its session ended")
	frozen.kill()
	reads[0].reclaim()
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
	r.veteran()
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
	nodes := append(r.mutualReaders(), r.veteran())

	// Other programs make files too, so outside the plugins' own TMPDIR only those count that they
	// hold or that are named after them.
	var held, left []string
	for _, n := range nodes {
		held = append(held, n.process().writtenFiles()...)
		n.mayExit.Store(true)
	}
	for _, n := range nodes {
		n.kill()
	}
	for _, n := range r.nodes {
		left = append(left, n.process().sysvSegments(began)...)
		held = append(held, n.namesakes()...)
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

// namesakes returns the files in the usual places that have n's process id as a word of their name,
// or begin with its name.
func (n *node) namesakes() (paths []string) {
	named := regexp.MustCompile(fmt.Sprintf(`^\.?(kvhaul-plugin-)?%s[-_.]|[-_.]%d([-_.]|$)`, regexp.QuoteMeta(n.plugin.Name), n.plugin.PID()))
	for _, folder := range []string{"/tmp", "/var/tmp", "/dev/shm", "/run", "/run/lock", "."} {
		entries, _ := os.ReadDir(folder) // the plugin could not write there either
		for _, entry := range entries {
			if named.MatchString(entry.Name()) {
				paths = append(paths, filepath.Join(folder, entry.Name()))
			}
		}
	}
	return paths
}
