package plugins

import (
	"fmt"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A State says whether a plugin can be used. Peers are told it, so it is the side channel's type.
type State = peerpb.Transport_State

// The states of a plugin.
const (
	Starting = peerpb.Transport_STATE_STARTING // pulls wait for it
	Ready    = peerpb.Transport_STATE_READY
	Down     = peerpb.Transport_STATE_DOWN // its last start failed, so pulls do not wait for it
)

// Info is what a plugin has declared at its start. Its pongs may bring a newer Detail.
type Info struct {
	PID             int
	Version, Detail string
	Address         []byte
	LocalOnly       bool // it is not meant to reach other machines
	ProbeBytes      int  // the size of its region for probes, or 0 if it has none
}

// A Fence is an order to kill a plugin.
type Fence struct {
	// Deliberate means that the plugin has not crashed: it is killed, say, to stop one read. The other
	// reads that depended on it, ours and our peers', are then run again.
	Deliberate bool
	// Unwell goes with Deliberate, for a plugin that runs but does not work. See health.go.
	Unwell bool
	Reason string
}

// An Ending says how a plugin's process ended.
type Ending struct {
	Crashed  bool // its reads have failed. Otherwise they can be run again at no cost
	Unwell   bool // see Fence
	Unfenced bool // it could not be killed, and may still write
	Cause    string
}

// A Plugin is one transport's program, over its restarts. Each start is a new epoch.
type Plugin struct {
	ID   ID
	Name string

	set *Set
	*lineage
	state State
	why   string // why it is not ready
	info  Info
	epoch uint64
	fence *Fence // ordered, and not yet followed by Set.Down

	pings      pings
	hearing    *hearing    // only health.go uses it
	retirement *retirement // only replace.go uses it
}

func (p *Plugin) String() string { return fmt.Sprintf("%s plugin (pid %d)", p.Name, p.info.PID) }

// State returns the plugin's state.
func (p *Plugin) State() State { return p.state }

// WhyNotReady explains any state but Ready.
func (p *Plugin) WhyNotReady() string { return p.why }

// Epoch returns the number of the plugin's last start.
func (p *Plugin) Epoch() uint64 { return p.epoch }

// Info returns what the plugin declared at its last start.
func (p *Plugin) Info() Info { return p.info }

// Announcement returns what consumers need to know of the plugin.
func (p *Plugin) Announcement() *peerpb.Transport {
	return &peerpb.Transport{
		Name: p.Name, State: p.state, Epoch: p.epoch, Address: p.info.Address, CrashedEpoch: p.crashedEpoch, ProbeBytes: uint64(p.info.ProbeBytes),
		Detail: p.info.Detail,
	}
}

// Send gives the plugin a command. It drops the command unless the plugin is ready.
func (p *Plugin) Send(c *pluginpb.Command) {
	if p.state == Ready {
		p.set.io.Command(p.ID, c)
	}
}

// Up handles a plugin's start, and returns its epoch.
func (s *Set) Up(id ID, info Info) (epoch uint64) {
	p := s.all[id]
	if p == nil {
		return 0
	}
	p.lastEpoch++
	p.epoch = p.lastEpoch
	p.state, p.info, p.why, p.complaints = Ready, info, "", nil
	p.startPings()
	s.producer.Announce()
	s.consumer.PluginsChanged()
	return p.epoch
}

// Failed handles a start that failed.
func (s *Set) Failed(id ID, cause string) {
	p := s.all[id]
	if p == nil {
		return
	}
	if p.why = cause; p.state != Down {
		p.state = Down
		s.producer.Announce()
		s.consumer.PluginsChanged()
	}
}

// Down handles the end of a plugin's process, and reports whether that counts as a crash. The process can
// no longer write, unless unfenced is set. how completes a sentence about it, as in "died: signal SIGKILL".
func (s *Set) Down(id ID, how string, unfenced bool) (crashed bool) {
	p := s.all[id]
	if p == nil {
		return false
	}
	fence := p.fence
	if p.fence = nil; fence == nil {
		fence = &Fence{}
		p.withdraw(*fence, fmt.Sprintf("%s %s", p, how))
	}
	crashed = p.countsAsCrash(*fence)
	s.consumer.PluginEnded(p, Ending{Crashed: crashed, Unwell: fence.Unwell, Unfenced: unfenced, Cause: p.why})
	p.dismissIfDone()
	return crashed
}

// Fence orders the plugin killed, if it is running. Its reads may write until Set.Down is called.
func (p *Plugin) Fence(f Fence) {
	if p.state == Ready {
		p.fence = &f
		p.withdraw(f, fmt.Sprintf("%s was killed: %s", p, f.Reason))
		p.set.io.Fence(p.ID, f)
	}
}

// withdraw stops all use of the plugin's present epoch, here and by our consumers.
func (p *Plugin) withdraw(f Fence, why string) {
	p.state, p.why = Starting, why
	if p.countsAsCrash(f) {
		p.crashedEpoch = p.epoch
	}
	p.set.clock.Stop(&p.pings.heartbeat)
	p.set.consumer.PluginWithdrawn(p)
	p.set.producer.Announce()
	p.endHearing()
	p.wakeWaiters(p.pings.sent)
}
