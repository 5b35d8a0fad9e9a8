package sim

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
)

// A brokenPath is one producer and two consumers that pull all the time. For a long while, the first
// consumer's path over the first transport has a fault.
type brokenPath struct {
	kind     faultKind
	attempts int
	backends []backend
	more     func(*run) // adds further faults
}

const (
	brokenFor = 40 * stall
	pullEvery = stall / 4
)

func (b brokenPath) run(seed uint64) (r *run, victim, bystander []*request, err error) {
	r = newScene(seed, b.attempts, consumer.DefaultWindow, b.backends...)
	defer r.catch(&err)
	r.addNodes(3, 32)
	r.faults = append(r.faults, &fault{kind: b.kind, a: r.nodes[0], b: r.nodes[1], until: brokenFor, effectsUntil: brokenFor})
	if b.more != nil {
		b.more(r)
	}
	var transfers [2][]*transfer
	for at := time.Duration(0); at < 3*brokenFor; at += pullEvery {
		for i := range transfers {
			transfers[i] = append(transfers[i], r.pullBlock(r.nodes[0], r.nodes[1+i], at+r.upTo(pullEvery), longTimeout))
		}
	}
	r.runUntilIdle()
	for i := range transfers[0] {
		victim, bystander = append(victim, transfers[0][i].pulls[0]), append(bystander, transfers[1][i].pulls[0])
	}
	return r, victim, bystander, nil
}

func TestABrokenPathCostsOnlyItsFirstPulls(t *testing.T) {
	for _, kind := range []faultKind{blackhole, firewalled} {
		for _, cancel := range []cancelStyle{stops, ignores, reportsNotStopped} {
			for attempts := 1; attempts <= 2; attempts++ {
				b := brokenPath{kind, attempts, []backend{{name: "a", probes: true, cancel: cancel}, {name: "b", probes: true}}, nil}
				for seed := range max(*seeds/2000, 1) {
					name := fmt.Sprintf("%+v, seed %d", b, seed)
					r, victim, bystander, err := b.run(seed)
					require.NoError(t, err, name)
					for _, q := range append(victim, bystander...) {
						if q.code != "" {
							assert.True(t, kind == blackhole && attempts == 1 && q.accepted < 2*stall, "%s: %s failed as %s", name, q, q.code)
						}
					}
					assert.Equal(t, "b", victim[len(victim)/4].transport, name)
					assert.Equal(t, "a", victim[len(victim)-1].transport, "it returns to the path that has healed: %s", name)
					assert.LessOrEqual(t, r.outcomes["deliberate fence"], 4, "probes that do harm become rarer: %s", name)
				}
			}
		}
	}
}

func TestAConsumerWithNoPathHarmsNoOther(t *testing.T) {
	for _, kind := range []faultKind{blackhole, firewalled} {
		for _, probes := range []bool{true, false} {
			b := brokenPath{kind, 1, []backend{{name: "a", probes: probes}}, nil}
			for seed := range max(*seeds/2000, 1) {
				name := fmt.Sprintf("%+v, seed %d", b, seed)
				r, victim, bystander, err := b.run(seed)
				require.NoError(t, err, name)
				assert.Zero(t, r.outcomes["restart on complaints"], name)
				assert.NotEmpty(t, victim[len(victim)/4].code, name)
				assert.Empty(t, victim[len(victim)/3+1].code, "the first pull after the fault works: %s", name)
				for _, q := range bystander {
					assert.Empty(t, q.code, "%s: %s", name, q)
				}
			}
		}
	}
}

func TestATransportThatHasHealedIsFoundBehindOneThatNeverWorks(t *testing.T) {
	for _, kind := range []faultKind{blackhole, firewalled} {
		b := brokenPath{blackhole, 1, []backend{{name: "a", probes: true}, {name: "b", probes: true}}, func(r *run) {
			r.after(4*stall, func() {
				r.faults = append(r.faults, &fault{kind: kind, a: r.nodes[0], b: r.nodes[1], transport: 1, until: 6 * stall, effectsUntil: 6 * stall})
			})
		}}
		_, victim, _, err := b.run(1)
		require.NoError(t, err)
		for _, q := range victim {
			assert.True(t, q.code == "" || q.accepted < 9*stall, "after %s: %s, from %s, failed as %s", kind, q, q.accepted, q.code)
		}
	}
}

func TestHearingsDoNotMakeAWitnessProbeMoreOften(t *testing.T) {
	b := brokenPath{blackhole, 2, []backend{{name: "a", probes: true, cancel: ignores}, {name: "b", probes: true}}, func(r *run) {
		for transport := range r.backends {
			r.faults = append(r.faults, &fault{kind: firewalled, a: r.nodes[0], b: r.nodes[2], transport: transport, until: brokenFor, effectsUntil: brokenFor})
		}
	}}
	r, _, _, err := b.run(1)
	require.NoError(t, err)
	assert.LessOrEqual(t, r.outcomes["deliberate fence"], 5)
}
