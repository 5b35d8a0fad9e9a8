package chaos

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestOnlyAFaultOnAHostThatItNeededExplainsAFailure(t *testing.T) {
	seconds := func(from, to int64) span { return span{time.Unix(from, 0), time.Unix(to, 0)} }
	struck, spared := &node{}, &node{}
	for name, c := range map[string]struct {
		failure
		needless, excused int
	}{
		"began before the fault": {failure: failure{span: seconds(5, 11), needs: []*node{spared, struck}}},
		"ended after the repair": {failure: failure{span: seconds(19, 25), needs: []*node{struck}}},
		"needed another host":    {failure: failure{span: seconds(11, 12), needs: []*node{spared}}, needless: 1},
		"ended before the fault": {failure: failure{span: seconds(5, 9), needs: []*node{struck}}, needless: 1},
		"began after the repair": {failure: failure{span: seconds(21, 22), needs: []*node{struck}}, needless: 1},
		"lived through a pause":  {failure: failure{span: seconds(29, 31), needs: []*node{spared}}, excused: 1},
		"was submitted too late": {failure: failure{span: seconds(40, 42), needs: []*node{spared}, dawdled: true}, excused: 1},
		"cannot be judged yet":   {failure: failure{span: seconds(50, 70), needs: []*node{spared}}},
	} {
		b := &blame{
			tally:  newTally(Options{Broken: func(string) {}}),
			faults: []*outage{{seconds(10, 20), struck}}, pauses: []span{seconds(30, 32)}, failures: []failure{c.failure},
		}
		b.judge(time.Unix(60, 0))
		require.Equal(t, c.needless, b.tally.r.NeedlessFailures, name)
		require.Equal(t, c.excused, b.tally.r.Excused, name)
	}
}
