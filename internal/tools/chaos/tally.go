package chaos

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

// maxDetails is how many broken promises are described. All are counted.
const maxDetails = 50

// A violation is a kind of broken promise. It returns the report's counter for that kind.
type violation func(*Report) *int

func hostDeath(r *Report) *int       { return &r.HostDeaths }
func wrongBytes(r *Report) *int      { return &r.WrongBytes }
func lateWrite(r *Report) *int       { return &r.LateWrites }
func missingEvent(r *Report) *int    { return &r.MissingEvents }
func duplicateEvent(r *Report) *int  { return &r.DuplicateEvents }
func lateEvent(r *Report) *int       { return &r.LateEvents }
func wrongEvent(r *Report) *int      { return &r.WrongEvents }
func needlessFailure(r *Report) *int { return &r.NeedlessFailures }
func unrecovered(r *Report) *int     { return &r.Unrecovered }
func leak(r *Report) *int            { return &r.Leaks }

// A tally builds the report while the campaign runs.
type tally struct {
	announce func(string)

	mu    sync.Mutex
	r     Report
	kinds map[string]*outcomes
}

// outcomes collects the results of one kind of fault.
type outcomes struct {
	KindReport
	toEvent, toOK []time.Duration
}

func newTally(o Options) *tally {
	return &tally{
		announce: o.Broken, kinds: map[string]*outcomes{},
		r: Report{Transport: o.Transport.Name, Seed: o.Seed, Kinds: []KindReport{}, Skipped: map[string]string{}, Broken: []string{}},
	}
}

func (t *tally) update(change func(*Report)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change(&t.r)
}

func (t *tally) broken(b violation, format string, args ...any) {
	t.update(func(r *Report) {
		*b(r)++
		if len(r.Broken) < maxDetails {
			what := fmt.Sprintf(format, args...)
			r.Broken = append(r.Broken, what)
			t.announce(what)
		}
	})
}

func (t *tally) excused()         { t.update(func(r *Report) { r.Excused++ }) }
func (t *tally) unprovokedCrash() { t.update(func(r *Report) { r.UnprovokedCrashes++ }) }

func (t *tally) skipped(kind Kind, reason error) {
	t.update(func(r *Report) { r.Skipped[kind.Name] = reason.Error() })
}

func (t *tally) pulled(ok bool) {
	t.update(func(r *Report) {
		if r.Requests++; ok {
			r.OK++
		} else {
			r.Failed++
		}
	})
}

// recordFault counts a fault, with its victim's event and the times to that and to the next good pull.
func (t *tally) recordFault(kind Kind, midRead bool, victim api.Event, toEvent, toOK time.Duration) {
	t.update(func(r *Report) {
		r.Faults++
		o := t.kinds[kind.Name]
		if o == nil {
			o = &outcomes{KindReport: KindReport{Name: kind.Name, Endings: map[string]int{}}}
			t.kinds[kind.Name] = o
		}
		o.Faults++
		if midRead {
			o.MidRead++
		}
		if victim.Seq != 0 { // it has no event if its own host or engine was killed
			o.Endings[cmp.Or(victim.Code, api.OK)]++
			o.toEvent = append(o.toEvent, toEvent)
		}
		o.toOK = append(o.toOK, toOK)
	})
}

func (t *tally) report(took time.Duration) *Report {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.r
	r.Seconds = took.Round(time.Millisecond).Seconds()
	for _, name := range KindNames() {
		if o := t.kinds[name]; o != nil {
			o.EventP50, _ = medianAndMax(o.toEvent)
			o.RecoveryP50, o.RecoveryMax = medianAndMax(o.toOK)
			r.Kinds = append(r.Kinds, o.KindReport)
		}
	}
	return &r
}

// medianAndMax returns milliseconds.
func medianAndMax(times []time.Duration) (median, most float64) {
	if len(times) == 0 {
		return 0, 0
	}
	slices.Sort(times)
	return float64(times[len(times)/2].Microseconds()) / 1000, float64(times[len(times)-1].Microseconds()) / 1000
}
