// Package ledger makes all of a host's decisions: which requests are live, which blocks they use,
// what to send to peers and plugins, and when a wait has timed out.
//
// A Ledger is a state machine with no I/O, no clock and no goroutine. The methods of its parts are its
// inputs, and its outputs go to an [IO]. The same inputs give the same outputs in the same order, which
// lets the simulation replay a seed. It is not safe for concurrent use.
//
// Each role has a package, which can touch only its own state and the packages listed below it:
//
//	producer, consumer   offers and their leases; holds, pulls and probes. Neither imports the other.
//	plugins              our plugin processes: their starts, pings, fences and replacement
//	core                 what all roles share: requests and their events, blocks, timers and settings
//	liveness, overload   pure arithmetic: when a silence is too long, and which reads will be late
//
// A method named onX handles the message X. The terms are explained in docs/glossary.md.
package ledger

import (
	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/ledger/plugins"
	"github.com/kvhaul/kvhaul/host/internal/ledger/producer"
)

// IO carries out a ledger's decisions: package driver does it for real, and package sim in a model.
// Its methods must not block or call the ledger. Results come back later, as inputs. The ledger does
// not change a message after passing it.
type IO interface {
	core.IO
	plugins.IO
	producer.IO
	consumer.IO
}

// A Ledger is the state of one host.
type Ledger struct {
	*core.Core
	Plugins  *plugins.Set
	Producer *producer.Side
	Consumer *consumer.Side
}

// New returns a ledger at time zero. It has no plugins until Plugins.SetOrder is called.
func New(cfg core.Config, io IO) *Ledger {
	l := &Ledger{Core: core.New(cfg, io)}
	l.Plugins = plugins.NewSet(l.Core, io)
	l.Producer = producer.New(l.Core, l.Plugins, io)
	l.Consumer = consumer.New(l.Core, l.Plugins, io)
	l.Plugins.Notify(l.Producer, l.Consumer)
	return l
}

// Configure changes the settings. Requests and leases keep the deadlines that they have. Silences are
// judged by the new stall time at once.
func (l *Ledger) Configure(s core.Settings) {
	old := l.Config.Settings
	if l.Config.Settings = s; s.Terms() == old.Terms() {
		return
	}
	if s.Stall < old.Stall { // a silence that was harmless so far must not count against the shorter time
		l.Consumer.ForgetSilences()
		l.Plugins.ForgetSilences()
	}
	// A peer learns our terms only from the first message on a link, so every link is replaced.
	l.Consumer.Relink()
	l.Producer.Relink()
}

// BeginClosing makes the ledger refuse new requests for good, and tells our consumers that our end will
// be no crash. The pull that continues a live hold does not count as a new request.
func (l *Ledger) BeginClosing() {
	if !l.Book.Closing() {
		l.Book.Close()
		l.Producer.Announce()
	}
}

// Retained counts the state that the ledger keeps for requests, so that tests can detect leaks. It
// returns to 0 once all have ended, their events are acknowledged and a lease time has passed.
func (l *Ledger) Retained() int {
	return l.Core.Retained() + l.Plugins.Retained() + l.Producer.Retained() + l.Consumer.Retained()
}

// CheckRemaining probes whether the named transports would do for the peers that have been using others, as
// our producers or as our consumers. It calls ended once, with a sentence for each peer that would be cut off.
func (l *Ledger) CheckRemaining(transports []string, ended func(cutOff []string)) {
	var cutOff []string
	unanswered := 1 // until all have been asked
	answered := func(whyNot string) {
		if whyNot != "" {
			cutOff = append(cutOff, whyNot)
		}
		if unanswered--; unanswered == 0 {
			ended(cutOff)
		}
	}
	expect := func() func(string) {
		unanswered++
		return answered
	}
	l.Producer.CheckRemaining(transports, expect)
	l.Consumer.CheckRemaining(transports, expect)
	answered("")
}
