package overload

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// jobs makes one for each row of pull, size, time left and rate. A job's claim is its row.
func jobs(rows ...[4]float64) (all []*Job) {
	for i, r := range rows {
		all = append(all, &Job{Pull: uint64(r[0]), Claim: uint64(i), Size: r[1], Left: r[1], TimeLeft: r[2], Rate: r[3], GiveWay: func() {}})
	}
	return all
}

func rowsOf(jobs []*Job) (rows []int) {
	for _, j := range jobs {
		rows = append(rows, int(j.Claim))
	}
	return rows
}

func TestALateReadLeavesItsTierOnlyForOneThatGains(t *testing.T) {
	for name, c := range map[string]struct {
		jobs []*Job
		want []int
	}{
		"the next would be late too":   {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 15}), []int{0}},
		"alone":                        {jobs([4]float64{1, 100, 8}), nil},
		"the next is in time anyway":   {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 19}), nil},
		"the next is late anyway":      {jobs([4]float64{1, 100, 8}, [4]float64{2, 100, 9}), nil},
		"it is not in the way yet":     {jobs([4]float64{1, 100, 12}, [4]float64{2, 100, 18}, [4]float64{3, 100, 25}), nil},
		"a small one does not wait":    {jobs([4]float64{1, 100, 12}, [4]float64{2, 4, 2}, [4]float64{3, 100, 30}), nil},
		"small ones have half the way": {jobs([4]float64{1, 1000, 500}, [4]float64{2, 100, 15}, [4]float64{3, 100, 30}), []int{1}},
	} {
		excess, _ := InTheWay(Tiers(c.jobs), 10)
		assert.Equal(t, c.want, rowsOf(excess), name)
	}
}

func TestALateReadIsCrowdedOutOnlyForOneThatGains(t *testing.T) {
	for name, c := range map[string]struct {
		jobs []*Job
		want []int
	}{
		"time for two of three":    {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 8, 10}, [4]float64{3, 100, 8, 10}), []int{2}},
		"time for none":            {jobs([4]float64{1, 100, 4, 10}, [4]float64{2, 100, 4, 10}), nil},
		"two ranks of one pull":    {jobs([4]float64{1, 100, 8, 10}, [4]float64{1, 100, 8, 10}), nil},
		"the younger is in time":   {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 12, 10}), nil},
		"the other ends soon":      {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 20, 1, 10}), nil},
		"a frozen peer takes none": {jobs([4]float64{1, 100, 8, 10}, [4]float64{2, 100, 8, 0}), nil},
	} {
		assert.Equal(t, c.want, rowsOf(CrowdedOut(c.jobs)), name)
	}
}
