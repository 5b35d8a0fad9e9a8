package ledger

import "time"

// Settings are the part of a Config that may change while requests are live.
type Settings struct {
	Name         string
	Stall, Lease time.Duration
	Pull, Hold   time.Duration // for a request that names no timeout
	Attempts     int
	Checksum     bool
}

// terms are the settings that peers learn from a hello or a welcome.
func (s Settings) terms() Settings {
	return Settings{Name: s.Name, Stall: s.Stall, Lease: s.Lease, Checksum: s.Checksum}
}

// Name returns the host's.
func (l *Ledger) Name() string { return l.cfg.Name }

// Configure changes the settings. Deadlines that are running stay as they are.
func (l *Ledger) Configure(s Settings) {
	old := l.cfg.Settings
	if l.cfg.Settings = s; s.terms() == old.terms() {
		return
	}
	l.hello = newHello(l.cfg)
	if s.Stall < old.Stall {
		l.forgetSilence()
	}
	// Peers of every version take terms only from a link's first message, so each link is made anew.
	l.Relink()
	for _, c := range sortedByKey(l.consumers) {
		// One that may not have its welcome yet would take the link's end for a refusal.
		if c.outdated = c.incarnation != ""; c.welcomed {
			l.disconnectConsumer(c)
		}
	}
}

// forgetSilence keeps a silence that was harmless from counting against a shorter stall time.
func (l *Ledger) forgetSilence() {
	for _, p := range sortedByKey(l.peers) {
		p.silence, p.interval = 0, min(p.interval, l.heartbeat())
		l.setTimer(&p.heartbeat, p.interval)
	}
	for _, p := range l.slots {
		p.pingWait = 0
		for _, c := range p.conns {
			c.silence = 0
		}
	}
}

// Relink replaces the link to every producer. Whatever was unanswered is sent again on the new one.
func (l *Ledger) Relink() {
	for _, p := range sortedByKey(l.peers) {
		l.disconnect(p)
		l.connect(p)
	}
}
