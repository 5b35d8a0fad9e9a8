package producer

import (
	"cmp"
	"slices"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// Only a consumer can test its path to us. So when we need to know, we ask it to run a probe.

// maxWitnesses is how many consumers are asked in a plugin's hearing.
const maxWitnesses = 3

// A question is a Probe that a consumer has yet to answer.
type question struct {
	timeout  core.Timer
	answered func(*peerpb.Probed)
}

// ask calls answered once, and later. It gets nil if the consumer's link ends or it does not answer in time.
func (c *consumer) ask(m *peerpb.Probe, answered func(*peerpb.Probed)) {
	s, q := c.side, &question{answered: answered}
	m.Id = s.clock.NewID()
	q.timeout.Fire = func() { c.answer(m.Id, nil) }
	s.clock.Set(&q.timeout, s.cfg.ProbeTimeout(len(m.Transports))+s.cfg.Stall)
	c.questions[m.Id] = q
	c.reply(&peerpb.Reply{Kind: &peerpb.Reply_Probe{Probe: m}})
}

func (c *consumer) answer(id uint64, m *peerpb.Probed) {
	if q := c.questions[id]; q != nil {
		delete(c.questions, id)
		c.side.clock.Stop(&q.timeout)
		q.answered(m)
	}
}

// AskWitnesses implements plugins.Producer. It picks the consumers that were last active.
func (s *Side) AskWitnesses(transport string, accusers []string, answered func(carried bool)) (asked int) {
	witnesses := slices.DeleteFunc(core.Sorted(s.consumers), func(c *consumer) bool {
		return !c.welcomed || !c.compatible || slices.Contains(accusers, c.incarnation)
	})
	slices.SortStableFunc(witnesses, func(a, b *consumer) int { return cmp.Compare(b.lastUsed, a.lastUsed) })
	witnesses = witnesses[:min(len(witnesses), maxWitnesses)]
	for _, c := range witnesses {
		c.ask(&peerpb.Probe{Transports: []string{transport}}, func(m *peerpb.Probed) { answered(m.GetCarried()) })
	}
	return len(witnesses)
}

// CheckRemaining is this side's part of Ledger.CheckRemaining. For each consumer that it asks it calls expect,
// and later gives the function that this returns the reason why that consumer would be cut off, or "".
func (s *Side) CheckRemaining(transports []string, expect func() func(whyNot string)) {
	for _, c := range core.Sorted(s.consumers) {
		if !c.welcomed {
			continue
		}
		answered := expect()
		c.ask(&peerpb.Probe{Transports: transports, OnlyIfUsingAnother: true}, func(m *peerpb.Probed) {
			if why := m.GetNoTransport(); why != "" {
				answered("for the consumer " + c.name + ", " + safelog.Text(why))
			} else {
				answered("")
			}
		})
	}
}
