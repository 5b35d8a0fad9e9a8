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
		"was submitted too late": {failure: failure{span: seconds(40, 42), needs: []*node{spared}, slowSubmit: true}, excused: 1},
		"cannot be judged yet":   {failure: failure{span: seconds(50, 70), needs: []*node{spared}}},
	} {
		b := &classifier{
			tally:  newTally(Options{Broken: func(string) {}}),
			faults: []*outage{{seconds(10, 20), struck}}, pauses: []span{seconds(30, 32)}, failures: []failure{c.failure},
		}
		b.judge(time.Unix(60, 0))
		require.Equal(t, c.needless, b.tally.r.NeedlessFailures, name)
		require.Equal(t, c.excused, b.tally.r.Excused, name)
	}
}

func TestOnlyAPauseOrAFreezeOfItsHostExplainsALateEvent(t *testing.T) {
	second := func(s int64) time.Time { return time.Unix(s, 0) }
	for name, c := range map[string]struct {
		timeoutMS               int
		accepted, thawed, ended int64
		late, excused           int
	}{
		"in time for a fence":     {accepted: 10, ended: 24},
		"too late":                {accepted: 10, ended: 25, late: 1},
		"a timeout of its own":    {timeoutMS: 1, accepted: 10, ended: 17, late: 1},
		"its host was frozen":     {accepted: 10, thawed: 20, ended: 34},
		"too long after the thaw": {accepted: 10, thawed: 20, ended: 35, late: 1},
		"lived through a pause":   {accepted: 40, ended: 55, excused: 1},
	} {
		l := &part{incarnation: &incarnation{node: &node{}}, acceptedAt: second(c.accepted), endedAt: second(c.ended)}
		l.incarnation.thawed.Store(new(second(c.thawed)))
		b := &classifier{
			tally:  newTally(Options{Broken: func(string) {}}),
			faults: []*outage{{span{second(10), second(60)}, l.incarnation.node}}, pauses: []span{{second(45), second(46)}},
		}
		(&campaign{Options: Options{Stall: time.Second}, classifier: b}).checkDeadline(&request{timeoutMS: c.timeoutMS}, l, name)
		b.judge(second(60))
		require.Equal(t, c.late, b.tally.r.LateEvents, name)
		require.Equal(t, c.excused, b.tally.r.Excused, name)
	}
}
