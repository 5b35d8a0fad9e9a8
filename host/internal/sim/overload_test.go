package sim

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/kvhaul/kvhaul/host/internal/ledger/consumer"
)

// A crowd is pulls of one size through one node's slow link, with no other fault. Its times are in
// units of what one pull takes alone.
type crowd struct {
	producers, consumers, pulls int
	every, timeout              float64
	dipAt, dipFor               float64 // the link has a tenth of its rate then
	window                      int
}

// ok returns how many of the crowd's pulls end ok.
func (c crowd) ok(seed uint64) (ok int, err error) {
	const unit = 1400 * ms
	r := newScene(seed, 1, c.window, backend{name: "a", counts: true})
	defer r.catch(&err)
	r.addNodes(c.producers+c.consumers, c.pulls)
	f := &fault{kind: slowLink, a: r.nodes[0], until: time.Hour, effectsUntil: time.Hour, rate: blockBytes / unit.Seconds()}
	if c.consumers == 1 {
		f.a = r.nodes[c.producers]
	}
	r.faults = append(r.faults, f)
	r.share(f)
	after := func(units float64) time.Duration { return time.Duration(units * float64(unit)) }
	r.after(after(c.dipAt), func() { f.rate /= 10 })
	r.after(after(c.dipAt+c.dipFor), func() { f.rate *= 10 })

	var all []*transfer
	for i := range c.pulls {
		from, to := r.nodes[i%c.producers], r.nodes[c.producers+i%c.consumers]
		all = append(all, r.pullBlock(from, to, after(float64(i)*c.every)+r.upTo(20*ms), after(c.timeout)))
	}
	r.runUntilIdle()
	for _, t := range all {
		if t.pulls[0].code == "" {
			ok++
		}
	}
	return ok, nil
}

func TestOverload(t *testing.T) {
	for _, ends := range [][2]int{{1, 1}, {2, 1}, {4, 1}, {12, 1}, {1, 2}, {1, 4}, {1, 12}} {
		for name, c := range map[string]struct {
			crowd
			least int
		}{
			"a burst":         {crowd{pulls: 12, timeout: 7.8}, 6},
			"a large burst":   {crowd{pulls: 36, timeout: 7.8}, 6},
			"sustained":       {crowd{pulls: 36, every: 0.5, timeout: 7.8}, 24},
			"a small window":  {crowd{pulls: 36, every: 0.5, timeout: 7.8, window: 4}, 24},
			"just time":       {crowd{pulls: 7, timeout: 7.8}, 7},
			"a dip":           {crowd{pulls: 6, timeout: 8.5, dipAt: 2, dipFor: 1.5}, 6},
			"just not enough": {crowd{pulls: 8, timeout: 7.8}, 6},
		} {
			if c.producers, c.consumers = ends[0], ends[1]; c.window == 0 {
				c.window = consumer.DefaultWindow
			}
			if c.every > 0 {
				// Only one connection's reads can wait their turn. Those of many run side by side, and the
				// ones that give way have had a share of the link by then.
				c.least -= map[int]int{4: 2, 12: 8}[max(c.producers, c.consumers)]
			}
			var got []int
			for seed := range max(*seeds/2000, 1) {
				ok, err := c.ok(seed)
				assert.NoError(t, err, "%s, %+v, seed %d", name, c.crowd, seed)
				assert.GreaterOrEqual(t, ok, c.least, "%s, %+v, seed %d", name, c.crowd, seed)
				got = append(got, ok)
			}
			t.Logf("%v %s: %v", ends, name, got)
		}
	}
}
