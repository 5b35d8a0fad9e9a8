package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// This file foresees which reads will be late, and picks those that should give way. It knows
// nothing of the ledger: pace.go applies it on the consumer, and referee.go on the producer.
// Sizes are in bytes, times in seconds and rates in bytes a second.

const (
	// A link's usual rate is its median over loadMemory, so a dip of up to half of that changes no forecast.
	loadMemory = 8 * time.Second
	// A read gives way only after an overload has lasted for a tenth of its time left, and for minStrain.
	minStrain = 750 * time.Millisecond
	// A queued read is judged when it is due to begin within horizon. Until then it costs nothing.
	horizon = 1.0
)

// A load is the recent history of a link that reads may be sharing.
type load struct {
	rates        []float64     // oldest first
	strain, calm time.Duration // for how long it has been overloaded, and since when not
}

// observe records the link's present rate, and returns the factor that would undo a dip.
func (o *load) observe(rate float64, interval time.Duration) (boost float64) {
	o.rates = append(o.rates[max(len(o.rates)-int(loadMemory/interval), 0):], rate)
	if rate == 0 {
		return 1
	}
	return max(slices.Sorted(slices.Values(o.rates))[len(o.rates)/2]/rate, 1)
}

// note records whether some read would gain if another gave way. Giving way ends that for a
// moment, so only a long calm ends an overload.
func (o *load) note(overloaded bool, interval time.Duration) {
	if overloaded {
		o.strain, o.calm = o.strain+interval, 0
	} else if o.calm += interval; o.calm >= loadMemory/2 {
		o.strain = 0
	}
}

// lasting reports whether the overload has lasted long enough to cost j its pull.
func (o *load) lasting(j *job) bool {
	return o.strain >= minStrain && o.strain.Seconds() >= j.slack/10
}

// A job is a read as a forecast sees it.
type job struct {
	pull       uint64 // the jobs of one pull stand or fall together
	claim      uint64
	size, left float64
	slack      float64 // until its deadline

	// For the first of a lane.
	rate    float64
	behind  float64 // left of the rest of its lane
	running float64 // for how long it has been the first

	giveWay func() // nil if it takes nothing from the link yet
}

func (j *job) late() bool { return j.left > j.rate*j.slack }

// A lane is those reads of a connection that wait for each other. Lanes share the connection equally.
type lane struct {
	jobs []*job
	left float64
}

// lanesOf divides a connection's jobs, given in order of arrival, as its plugin does.
func lanesOf(jobs []*job) (lanes []lane) {
	for _, j := range jobs {
		i := slices.IndexFunc(lanes, func(l lane) bool { return !plan.Passes(int(j.size), int(l.jobs[0].size)) })
		if i < 0 {
			i, lanes = len(lanes), append(lanes, lane{})
		}
		lanes[i].jobs, lanes[i].left = append(lanes[i].jobs, j), lanes[i].left+j.left
	}
	return lanes
}

// inTheWay returns the jobs at the front of a connection's lanes that will be late, and would make
// one behind them late too. overloaded is also set if such jobs are still far from the front.
func inTheWay(lanes []lane, rate float64) (excess []*job, overloaded bool) {
	for i, ours := range lanes {
		// timeFor is how long this lane takes over so many bytes, beside the others.
		timeFor := func(bytes float64) float64 {
			all := bytes
			for k, other := range lanes {
				if k != i {
					all += min(bytes, other.left)
				}
			}
			return all / rate
		}
		var late []*job
		var kept, all float64 // the bytes ahead, without and with the late jobs
		for _, j := range ours.jobs {
			end, near := timeFor(kept+j.left), j.left < j.size || timeFor(kept) <= horizon
			if near && j.left == j.size {
				// Under overload every job gets its turn at the last moment, and any error would lose it.
				end += min(end/4, horizon)
			}
			if end > j.slack {
				if near && j.giveWay != nil {
					late = append(late, j)
				}
				all += j.left * min(max((j.slack-timeFor(all))/(timeFor(all+j.left)-timeFor(all)), 0), 1) // it stops at its deadline
				continue
			}
			if kept, all = kept+j.left, all+j.left; timeFor(all) > j.slack {
				excess, late, overloaded = append(excess, late...), nil, true
			}
		}
	}
	return excess, overloaded
}

// crowdedOut takes jobs that run side by side, and returns those that must give way for as many of
// the others as possible to be in time, oldest first. It returns none unless one would gain.
//
// Nobody knows whether they do share a link. So a pull that is in time at its present rate is never
// picked, and a wrong guess costs only one that was lost anyway.
func crowdedOut(jobs []*job) (excess []*job) {
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j *job) bool { return j.rate <= 0 })
	if !slices.ContainsFunc(jobs, (*job).late) {
		return nil
	}
	var total float64
	for _, j := range jobs {
		total += j.rate
	}
	// carried is how much the link carries for others before j ends. What one no longer needs goes to the rest.
	carried := func(j *job, others []*job) (bytes float64) {
		for _, o := range others {
			bytes += min(o.left+o.behind, o.rate*j.left/j.rate)
		}
		return bytes
	}

	const margin = 0.95 // those that are kept end together, so one error would lose them all
	var kept, rescued []*job
	ahead := map[*job]float64{} // carried for kept
	for _, pull := range byPrecedence(jobs) {
		late := slices.DeleteFunc(slices.Clone(pull), func(j *job) bool { return !j.late() })
		for _, j := range late {
			ahead[j] = carried(j, kept)
		}
		tooMuch := func(j *job) bool { return ahead[j]+carried(j, pull) > margin*total*j.slack }
		if slices.ContainsFunc(late, tooMuch) || slices.ContainsFunc(rescued, tooMuch) {
			excess = append(excess, late[0])
			continue
		}
		kept, rescued = append(kept, pull...), append(rescued, late...)
		for _, j := range rescued {
			ahead[j] += carried(j, pull)
		}
	}
	if !slices.ContainsFunc(rescued, func(j *job) bool { return carried(j, jobs) > total*j.slack }) {
		return nil
	}
	return excess
}

// byPrecedence groups jobs by pull: first those that are in time, then the late ones by age.
func byPrecedence(jobs []*job) [][]*job {
	var inTime, late [][]*job
	pulls := map[uint64][]*job{}
	for _, j := range jobs {
		pulls[j.pull] = append(pulls[j.pull], j)
	}
	for _, pull := range sortedByKey(pulls) {
		if slices.ContainsFunc(pull, (*job).late) {
			late = append(late, pull)
		} else {
			inTime = append(inTime, pull)
		}
	}
	slices.SortStableFunc(late, func(a, b []*job) int { return cmp.Compare(b[0].running, a[0].running) })
	return append(inTime, late...)
}
