package chaos

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// A Report is the result of a campaign.
type Report struct {
	Transport string  `json:"transport"`
	Seed      uint64  `json:"seed"`
	Seconds   float64 `json:"seconds"`
	Faults    int     `json:"faults"`
	// Requests counts the pulls that had an event, one for each of a consumer's ranks.
	Requests int `json:"requests"`
	OK       int `json:"ok"`
	Failed   int `json:"failed"`

	// Each of these counts broken promises.
	HostDeaths       int `json:"host_deaths"`
	WrongBytes       int `json:"wrong_bytes"`
	LateWrites       int `json:"late_writes"`
	MissingEvents    int `json:"missing_events"`
	DuplicateEvents  int `json:"duplicate_events"`
	Leaks            int `json:"leaks"`
	LateEvents       int `json:"late_events"`       // of pulls, after their timeout and a fence
	WrongEvents      int `json:"wrong_events"`      // with no cause, or the wrong blocks or size
	NeedlessFailures int `json:"needless_failures"` // of requests that depended on no faulted part
	Unrecovered      int `json:"unrecovered"`       // a host that did not work again, which ends the run

	// Excused counts the needless failures and late events that a pause of the machine explains.
	Excused int `json:"excused"`
	// UnprovokedCrashes counts producers' plugins that died although no fault was aimed at them.
	UnprovokedCrashes int `json:"unprovoked_crashes"`

	Kinds []KindReport `json:"kinds"`
	// Skipped says, by kind, why a fault could not be injected. No count includes such a fault.
	Skipped map[string]string `json:"skipped"`
	// Broken describes the first broken promises, and Logs is then the folder of the hosts' logs.
	Broken []string `json:"broken"`
	Logs   string   `json:"logs,omitempty"`
}

// A KindReport is the result of one kind of fault.
type KindReport struct {
	Name   string `json:"name"`
	Faults int    `json:"faults"`
	// MidRead counts those that landed when some but not all of the victim's bytes had.
	MidRead int `json:"mid_read"`
	// Endings counts the victims by their code, or "ok".
	Endings map[string]int `json:"endings"`
	// The times are from the fault to the victim's event, and to the next good request on its route.
	EventP50    float64 `json:"event_p50_ms"`
	RecoveryP50 float64 `json:"recovery_p50_ms"`
	RecoveryMax float64 `json:"recovery_max_ms"`
}

// Kept reports whether every promise was kept.
func (r *Report) Kept() bool { return len(r.Broken) == 0 }

// Print writes the report for people.
func (r *Report) Print(w io.Writer) {
	fmt.Fprintf(w, "%d faults on %s in %.1f s, seed %d. %d pulls: %d ok, %d failed.\n\n",
		r.Faults, r.Transport, r.Seconds, r.Seed, r.Requests, r.OK, r.Failed)

	const row = "%-23s %6v %9v %9s %10s %9s   %s\n"
	fmt.Fprintf(w, row, "fault", "count", "mid-read", "to event", "to next ok", "at worst", "the victim ended as")
	for _, k := range r.Kinds {
		toEvent, endings := "-", "(it died with its host or engine)"
		if len(k.Endings) > 0 {
			toEvent, endings = milliseconds(k.EventP50), describe(k.Endings)
		}
		fmt.Fprintf(w, row, k.Name, k.Faults, k.MidRead, toEvent, milliseconds(k.RecoveryP50), milliseconds(k.RecoveryMax), endings)
	}

	for _, name := range slices.Sorted(maps.Keys(r.Skipped)) {
		fmt.Fprintf(w, "%-23s skipped: %s\n", name, r.Skipped[name])
	}

	fmt.Fprintln(w)
	for _, promise := range []struct {
		name, counts string
		violations   int
	}{
		{
			"One ending",
			fmt.Sprintf("%d missing events, %d duplicates, %d late", r.MissingEvents, r.DuplicateEvents, r.LateEvents),
			r.MissingEvents + r.DuplicateEvents + r.LateEvents,
		},
		{"ok means the right bytes", fmt.Sprintf("%d pulls with wrong bytes", r.WrongBytes), r.WrongBytes},
		{"An event gives the blocks back", fmt.Sprintf("%d late writes", r.LateWrites), r.LateWrites},
		{
			"A host outlives plugins and peers",
			fmt.Sprintf("%d host deaths, %d needless failures, %d unrecovered", r.HostDeaths, r.NeedlessFailures, r.Unrecovered),
			r.HostDeaths + r.NeedlessFailures + r.Unrecovered,
		},
		{"A failure names its cause", fmt.Sprintf("%d wrong events", r.WrongEvents), r.WrongEvents},
		{"Nothing accumulates", fmt.Sprintf("%d leaks", r.Leaks), r.Leaks},
	} {
		verdict := "kept"
		if promise.violations > 0 {
			verdict = "BROKEN"
		}
		fmt.Fprintf(w, "%-6s  %-35s %s\n", verdict, promise.name, promise.counts)
	}

	if r.UnprovokedCrashes > 0 {
		fmt.Fprintf(w, "\nProducers' plugins that died with no fault aimed at them: %d. Their hosts restarted them.\n", r.UnprovokedCrashes)
	}
	if r.Excused > 0 {
		fmt.Fprintf(w, "\nFailures and delays put down to pauses of this machine: %d. A longer --stall avoids them.\n", r.Excused)
	}
	if r.Logs != "" {
		fmt.Fprintf(w, "\nThe hosts' logs are in %s.\n", r.Logs)
	}
}

func milliseconds(ms float64) string { return fmt.Sprintf("%.0f ms", ms) }

// describe lists endings, the commonest first.
func describe(endings map[string]int) string {
	codes := slices.SortedFunc(maps.Keys(endings), func(a, b string) int { return cmp.Or(endings[b]-endings[a], cmp.Compare(a, b)) })
	for i, code := range codes {
		codes[i] = fmt.Sprint(endings[code], " ", code)
	}
	return strings.Join(codes, ", ")
}
