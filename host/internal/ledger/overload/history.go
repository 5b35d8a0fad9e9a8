package overload

import (
	"slices"
	"time"
)

const (
	// A link's usual rate is its median over loadMemory, so a dip of up to half of that changes no forecast.
	loadMemory = 8 * time.Second
	// A read gives way only after an overload has lasted for a tenth of its time left, and for minStrain.
	minStrain = 750 * time.Millisecond
	// A connection's rate is taken over paceSamples heartbeats, and is known after half as many.
	paceSamples = 4
)

// A Load is the recent history of a link that reads may be sharing.
type Load struct {
	rates  []float64     // oldest first
	strain time.Duration // for how long it has been overloaded
	calm   time.Duration // since it was last seen to be
}

// Observe records the link's present rate. If that is below the usual rate, it returns the factor between
// the two, and otherwise 1. Forecasts multiply by it, so that a short dip fails no pull.
func (l *Load) Observe(rate float64, interval time.Duration) (boost float64) {
	l.rates = append(l.rates[max(len(l.rates)-int(loadMemory/interval), 0):], rate)
	if rate == 0 {
		return 1
	}
	return max(slices.Sorted(slices.Values(l.rates))[len(l.rates)/2]/rate, 1)
}

// Note records whether the link is overloaded now, which means that one read would gain if another gave
// way. Each read that gives way brings a moment's relief, so only a long calm counts as the overload's end.
func (l *Load) Note(overloaded bool, interval time.Duration) {
	if overloaded {
		l.strain, l.calm = l.strain+interval, 0
	} else if l.calm += interval; l.calm >= loadMemory/2 {
		l.strain = 0
	}
}

// Lasting reports whether the overload has lasted long enough to justify failing j's pull.
func (l *Load) Lasting(j *Job) bool {
	return l.strain >= minStrain && l.strain.Seconds() >= j.TimeLeft/10
}

// A Pace measures how fast a connection's bytes arrive, for as long as it has reads without a break.
type Pace struct {
	landed  int
	samples []paceSample // oldest first
}

type paceSample struct {
	at     time.Duration
	landed int
}

// Add counts bytes that have landed.
func (p *Pace) Add(bytes int) { p.landed += bytes }

// Sample is called at each heartbeat. It returns the rate, or 0 if that is not known yet.
func (p *Pace) Sample(now time.Duration) float64 {
	p.samples = append(p.samples[max(len(p.samples)-paceSamples, 0):], paceSample{now, p.landed})
	first := p.samples[0]
	if len(p.samples) <= paceSamples/2 || now == first.at {
		return 0
	}
	return float64(p.landed-first.landed) / (now - first.at).Seconds()
}
