// Package overload foresees which reads will be late, and picks those that should give way so that others
// are in time. It is pure arithmetic: consumer/pace.go and producer/referee.go apply it.
//
// Sizes are in bytes, times in seconds and rates in bytes a second.
package overload

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
)

// A queued read is judged only when it is due to begin within horizon. Until then it harms nobody.
const horizon = 1.0

// A Job is a read as a forecast sees it.
type Job struct {
	Pull       uint64 // the jobs with one Pull succeed or fail together
	Claim      uint64 // for the caller, to find the read again
	Size, Left float64
	TimeLeft   float64 // until its deadline

	// These are set for a job that is the first of its tier.
	Rate    float64
	Behind  float64 // the bytes left of the other jobs in its tier
	Running float64 // for how long it has been the first

	// GiveWay fails the job's pull. This package only looks at whether it is set: it is nil for a job
	// that its plugin does not have yet.
	GiveWay func()
}

func (j *Job) late() bool { return j.Left > j.Rate*j.TimeLeft }

// A Tier is a queue of reads on one connection, which are served one after the other. A read that is much
// smaller than the first of every tier begins a new one. Tiers share the connection equally.
type Tier struct {
	Jobs []*Job
	Left float64
}

// Tiers divides a connection's jobs, given in order of arrival, as its plugin does.
func Tiers(jobs []*Job) (tiers []Tier) {
	for _, j := range jobs {
		i := slices.IndexFunc(tiers, func(l Tier) bool { return !plan.Passes(int(j.Size), int(l.Jobs[0].Size)) })
		if i < 0 {
			i, tiers = len(tiers), append(tiers, Tier{})
		}
		tiers[i].Jobs, tiers[i].Left = append(tiers[i].Jobs, j), tiers[i].Left+j.Left
	}
	return tiers
}

// InTheWay returns the jobs that should leave a connection with the given rate: they are at or near the
// front of a tier, will be late, and would make a job behind them late too. overloaded reports whether
// there is any such job, even one that is still too far back to be returned.
func InTheWay(tiers []Tier, rate float64) (excess []*Job, overloaded bool) {
	for i, ours := range tiers {
		// timeFor returns how long this tier needs for so many bytes, while the other tiers take their shares.
		timeFor := func(bytes float64) float64 {
			all := bytes
			for k, other := range tiers {
				if k != i {
					all += min(bytes, other.Left)
				}
			}
			return all / rate
		}
		var late []*Job
		var kept, all float64 // the bytes ahead, without and with the late jobs
		for _, j := range ours.Jobs {
			end, near := timeFor(kept+j.Left), j.Left < j.Size || timeFor(kept) <= horizon
			if near && j.Left == j.Size {
				// Under overload a job gets its turn at the last moment, when the smallest error in this
				// forecast would make it late. So one that has not begun needs a margin.
				end += min(end/4, horizon)
			}
			if end > j.TimeLeft {
				if near && j.GiveWay != nil {
					late = append(late, j)
				}
				all += j.Left * min(max((j.TimeLeft-timeFor(all))/(timeFor(all+j.Left)-timeFor(all)), 0), 1) // it stops at its deadline
				continue
			}
			if kept, all = kept+j.Left, all+j.Left; timeFor(all) > j.TimeLeft {
				excess, late, overloaded = append(excess, late...), nil, true
			}
		}
	}
	return excess, overloaded
}

// CrowdedOut takes jobs that run side by side, and returns those that must give way for as many of
// the others as possible to be in time. Older pulls are saved first. It returns none unless that would
// save a pull.
//
// We cannot know whether the jobs really share a link. So a pull that is in time at its present rate is
// never picked, and a wrong guess only fails a pull that would have missed its deadline anyway.
func CrowdedOut(jobs []*Job) (excess []*Job) {
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j *Job) bool { return j.Rate <= 0 })
	if !slices.ContainsFunc(jobs, (*Job).late) {
		return nil
	}
	var total float64
	for _, j := range jobs {
		total += j.Rate
	}
	// carried returns how many bytes the link carries for others before j ends. When a job is done, its
	// share of the link goes to the rest.
	carried := func(j *Job, others []*Job) (bytes float64) {
		for _, o := range others {
			bytes += min(o.Left+o.Behind, o.Rate*j.Left/j.Rate)
		}
		return bytes
	}

	const margin = 0.95 // the jobs that are kept end at about the same time, so one error could make all late
	var kept, rescued []*Job
	ahead := map[*Job]float64{} // for each late job, the bytes that are carried for the kept ones before it ends
	for _, pull := range byPrecedence(jobs) {
		late := slices.DeleteFunc(slices.Clone(pull), func(j *Job) bool { return !j.late() })
		for _, j := range late {
			ahead[j] = carried(j, kept)
		}
		tooMuch := func(j *Job) bool { return ahead[j]+carried(j, pull) > margin*total*j.TimeLeft }
		if slices.ContainsFunc(late, tooMuch) || slices.ContainsFunc(rescued, tooMuch) {
			excess = append(excess, late[0])
			continue
		}
		kept, rescued = append(kept, pull...), append(rescued, late...)
		for _, j := range rescued {
			ahead[j] += carried(j, pull)
		}
	}
	if !slices.ContainsFunc(rescued, func(j *Job) bool { return carried(j, jobs) > total*j.TimeLeft }) {
		return nil
	}
	return excess
}

// byPrecedence groups jobs by pull: first those that are in time, then the late ones by age.
func byPrecedence(jobs []*Job) [][]*Job {
	var inTime, late [][]*Job
	pulls := map[uint64][]*Job{}
	for _, j := range jobs {
		pulls[j.Pull] = append(pulls[j.Pull], j)
	}
	for _, id := range slices.Sorted(maps.Keys(pulls)) {
		pull := pulls[id]
		if slices.ContainsFunc(pull, (*Job).late) {
			late = append(late, pull)
		} else {
			inTime = append(inTime, pull)
		}
	}
	slices.SortStableFunc(late, func(a, b []*Job) int { return cmp.Compare(b[0].Running, a[0].Running) })
	return append(inTime, late...)
}
