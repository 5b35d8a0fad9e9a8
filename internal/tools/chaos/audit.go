package chaos

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

const (
	// auditEvery is in faults. An audit cannot wait for the end, since killing a process also
	// destroys the evidence of its leaks.
	auditEvery = 10
	// spareDescriptors allows for connections that come and go with the load.
	spareDescriptors = 8
)

// usage is what a host and its plugin hold.
type usage struct{ host, plugin procfs.Usage }

func usageOf(n *node) (u usage, err error) {
	if u.host, err = procfs.UsageOf(n.incarnation.Load().Process.Pid); err == nil {
		u.plugin, err = procfs.UsageOf(n.plugin.Pid)
	}
	return u, err
}

// auditEventually counts a leak unless check passes within the time that a host has to clean up.
func (c *campaign) auditEventually(n *node, check func() error) bool {
	err := check()
	for began := time.Now(); err != nil && !c.classifier.overdue(began, 3*c.Stall); err = check() {
		time.Sleep(c.Stall / 50)
	}
	if err != nil {
		c.tally.broken(leak, "%s: %v", n.name(), err)
	}
	return err == nil
}

// auditProcesses checks that no process, descriptor or mapping has been left behind.
func (c *campaign) auditProcesses() {
	for _, n := range c.nodes {
		c.auditOldPlugins(n)
		var now usage
		if !c.auditEventually(n, func() (err error) {
			if err = c.findPlugins(nil); err == nil {
				now, err = usageOf(n)
			}
			return errors.Join(err, exceeds("host", now.host, n.baseline.host), exceeds("plugin", now.plugin, n.baseline.plugin))
		}) {
			n.baseline = now // so that one leak is counted once
		}
	}
}

func exceeds(who string, now, baseline procfs.Usage) error {
	switch {
	case now.Descriptors > baseline.Descriptors+spareDescriptors:
		return fmt.Errorf("its %s has %d descriptors, up from %d", who, now.Descriptors, baseline.Descriptors)
	case now.Arenas > baseline.Arenas:
		return fmt.Errorf("its %s maps %d arenas, up from %d", who, now.Arenas, baseline.Arenas)
	}
	return nil
}

func (c *campaign) auditOldPlugins(n *node) {
	c.auditEventually(n, func() error {
		if n.oldPlugins = slices.DeleteFunc(n.oldPlugins, func(pid int) bool { return !procfs.Runs(pid) }); len(n.oldPlugins) > 0 {
			return fmt.Errorf("its former plugins %v still run", n.oldPlugins)
		}
		return nil
	})
	n.oldPlugins = nil
}

// auditRequests checks, with the load stopped, that no host keeps a lease, a peer or a child too many.
func (c *campaign) auditRequests() {
	producers := len(slices.DeleteFunc(slices.Clone(c.nodes), func(n *node) bool { return !n.produces }))
	for _, n := range c.nodes {
		c.auditEventually(n, func() error {
			ctx, cancel := c.waitContext()
			defer cancel()
			l := n.incarnation.Load()
			status, err := l.Status(ctx)
			switch children := procfs.Children(l.Process.Pid); {
			case err != nil:
				return err
			case status.Live.Offers+status.Live.Holds+status.Live.Pulls > 0:
				return fmt.Errorf("it still has live requests: %+v", status.Live)
			case len(status.Peers) > producers:
				return fmt.Errorf("it has %d peers, and there are only %d producers", len(status.Peers), producers)
			case len(children) != 1:
				return fmt.Errorf("it has the children %v, and only one plugin", children)
			}
			return nil
		})
	}
}

// auditFiles checks, with the hosts stopped, that their temporary folder is empty.
func (c *campaign) auditFiles() {
	files, _ := os.ReadDir(rig.TempDir(c.dir)) // a folder that is gone holds nothing
	for _, f := range files {
		c.tally.broken(leak, "the file %s was left in %s", f.Name(), rig.TempDir(c.dir))
	}
}
