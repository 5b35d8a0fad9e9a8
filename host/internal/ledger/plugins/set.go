// Package plugins is the part of a ledger that knows the state of the host's own plugins. It pings them,
// fences those that stop answering, and lets a replaced one finish its work.
//
// It knows nothing of requests. It tells the two roles that do what has happened, through [Producer] and
// [Consumer].
package plugins

import (
	"time"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// CancelGrace is how long a plugin has to answer a cancelled read before it is fenced.
const CancelGrace = time.Second

// An ID names one supervisor's plugin, over all of its restarts. A plugin that replaces it has another.
// The caller picks IDs in rising order, and never reuses one.
type ID int

// IO is the part of ledger.IO that this package uses.
type IO interface {
	// Command goes to a running plugin. Set.Report follows.
	Command(id ID, c *pluginpb.Command)
	// Fence kills a plugin. Set.Down follows, once it can write no more.
	Fence(id ID, f Fence)
	// Release stops a plugin for good. It has no reads, and the ledger expects no more inputs about it.
	Release(id ID)
	LateCompletion()
}

// Producer is what the plugins need of the role that serves offers.
type Producer interface {
	// Announce tells our consumers the plugins' state, which has changed.
	Announce()
	// ClaimedOffers returns the offers that consumers may be reading at this moment.
	ClaimedOffers() Offers
	// AskWitnesses has a few consumers, other than the accusers, probe us over the named transport. It calls
	// answered once for each, with whether payload crossed, and returns how many it has asked.
	AskWitnesses(transport string, accusers []string, answered func(carried bool)) (asked int)
}

// Offers is a fixed set of offers.
type Offers interface {
	AnyLive() bool
	// AnyBeingRead reports whether a consumer has lately said that it is reading one of the live ones.
	AnyBeingRead() bool
}

// Consumer is what the plugins need of the role that pulls.
type Consumer interface {
	// PluginsChanged means that a pull which waits for a plugin may now have one, or no hope of one.
	PluginsChanged()
	// PluginWithdrawn means that p takes no more commands. Its reads may still write until PluginEnded.
	PluginWithdrawn(p *Plugin)
	PluginEnded(p *Plugin, e Ending)
	// PluginReplaced means that p should finish the reads that it has, and be given no others.
	PluginReplaced(p *Plugin)
	PluginReleased(p *Plugin)
	// Reads counts the reads that p has not finished.
	Reads(p *Plugin) int
	// ProbeSelf probes this very host over the named transport, and calls ended with whether payload crossed.
	ProbeSelf(transport string, ended func(carried bool))

	// CheckConnections is called at each heartbeat at which p owes no pong.
	CheckConnections(p *Plugin)
	OnDialed(p *Plugin, m *pluginpb.Dialed)
	OnDone(p *Plugin, m *pluginpb.Done)
	// OnPong is told whether the pong answers a heartbeat. Those come at even intervals, and can measure rates.
	OnPong(p *Plugin, m *pluginpb.Pong, heartbeat bool)
}

// A Set is all of a host's plugins. Its inputs ignore a plugin that has been released.
type Set struct {
	cfg      *core.Config
	clock    *core.Clock
	io       IO
	producer Producer
	consumer Consumer

	inUse    []*Plugin      // by preference
	all      map[ID]*Plugin // those in use, and those that have been replaced but still run
	lineages map[string]*lineage
}

// NewSet returns an empty set. Notify must be called before any other method.
func NewSet(c *core.Core, io IO) *Set {
	return &Set{cfg: c.Config, clock: c.Clock, io: io, all: map[ID]*Plugin{}, lineages: map[string]*lineage{}}
}

// Notify names the roles that depend on the plugins.
func (s *Set) Notify(p Producer, c Consumer) { s.producer, s.consumer = p, c }

// InUse returns the plugins that have not been replaced, in order of preference.
func (s *Set) InUse() []*Plugin { return s.inUse }

// Report handles a plugin's message, which is not trusted to be valid.
func (s *Set) Report(id ID, epoch uint64, report *pluginpb.Report) {
	p := s.all[id]
	if p == nil {
		return
	}
	if epoch != p.epoch {
		s.io.LateCompletion()
		return
	}
	switch m := report.Kind.(type) {
	case *pluginpb.Report_Dialed:
		s.consumer.OnDialed(p, m.Dialed)
	case *pluginpb.Report_Done:
		s.consumer.OnDone(p, m.Done)
	case *pluginpb.Report_Pong:
		p.onPong(m.Pong)
	}
}

// A Status describes a plugin. host.TransportStatus documents its fields.
type Status struct {
	Name, State     string
	PID, Restarts   int
	Version, Detail string
	LocalOnly       bool
}

var stateNames = map[State]string{Starting: "starting", Ready: "ready", Down: "down"}

// Status describes the plugins in use, in order of preference.
func (s *Set) Status() []Status {
	var all []Status
	for _, p := range s.inUse {
		status := Status{Name: p.Name, State: stateNames[p.state], Restarts: max(int(p.lastEpoch)-1, 0), Version: p.info.Version, Detail: p.why}
		status.LocalOnly = p.info.LocalOnly
		if p.state == Ready {
			status.PID, status.Detail = p.info.PID, p.info.Detail
		}
		all = append(all, status)
	}
	return all
}

// Retained is this package's part of Ledger.Retained.
func (s *Set) Retained() int {
	n := len(s.all) - len(s.inUse)
	for _, p := range s.all {
		n += len(p.pings.waiters)
	}
	return n
}
