package sdk

import (
	"context"
	"errors"
	"io"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

const (
	testRegion = 1 << 30
	testSlice  = 1 << 20
)

// A scripted transport's reads are the test's function. The address names the peer.
type scripted struct {
	read   func(ctx context.Context, peer string, plan Plan) error
	closed atomic.Int32
}

type scriptedConn struct {
	*scripted
	peer string
}

func (*scripted) Address() []byte { return nil }
func (*scripted) Limits() Limits  { return Limits{SliceBytes: testSlice, Parallel: 2} }
func (*scripted) Close() error    { return nil }

func (s *scripted) Dial(_ context.Context, address []byte) (Conn, error) {
	return scriptedConn{s, string(address)}, nil
}

func (c scriptedConn) Read(ctx context.Context, plan Plan) error { return c.read(ctx, c.peer, plan) }

func (c scriptedConn) Close() error {
	c.closed.Add(1)
	return nil
}

// A fakeHost is the other end of a session, in fake time. It has dialed connections 1 and 2.
type fakeHost struct {
	commands chan *pluginpb.Command
	reports  chan *pluginpb.Report
}

func (h fakeHost) Recv() (*pluginpb.Command, error) {
	if c, ok := <-h.commands; ok {
		return c, nil
	}
	return nil, io.EOF
}

func (h fakeHost) Send(r *pluginpb.Report) error {
	h.reports <- r
	return nil
}

func withSession(t *testing.T, s *scripted, test func(t *testing.T, h fakeHost)) {
	synctest.Test(t, func(t *testing.T) {
		h := fakeHost{make(chan *pluginpb.Command), make(chan *pluginpb.Report, 100)}
		session := newSession(s, nil, hclog.NewNullLogger())
		session.sizes = []int{testRegion}
		ended := make(chan error)
		go func() { ended <- session.run(h) }()
		for conn, peer := range map[uint64]string{1: "one", 2: "two"} {
			h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Dial{Dial: &pluginpb.Dial{
				Conn: conn, Address: []byte(peer), Regions: []*pluginpb.Region{{Size: testRegion / 2}},
			}}}
			require.Nil(t, (<-h.reports).GetDialed().Error)
		}
		test(t, h)
		close(h.commands)
		require.NoError(t, <-ended)
		assert.EqualValues(t, 2, s.closed.Load())
		assert.Empty(t, h.reports, "something was answered twice")
	})
}

func (h fakeHost) read(id, conn uint64, s Segment) {
	h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Read{Read: &pluginpb.Read{Id: id, Conn: conn, Plan: NewPlan(s).p.Proto()}}}
}

func (h fakeHost) cancel(id uint64) {
	h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Cancel{Cancel: &pluginpb.Cancel{Id: id}}}
}

func (h fakeHost) done() *pluginpb.Done { return (<-h.reports).GetDone() }

func (h fakeHost) moved() []uint64 {
	h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{}}}
	return (<-h.reports).GetPong().Moved
}

// slow takes a millisecond for each slice, whatever happens.
func slow(context.Context, string, Plan) error {
	time.Sleep(time.Millisecond)
	return nil
}

func TestAPlanOutOfBoundsNeverReachesTheTransport(t *testing.T) {
	s := &scripted{read: func(context.Context, string, Plan) error { return errors.New("reached") }}
	withSession(t, s, func(t *testing.T, h fakeHost) {
		h.read(1, 1, Segment{Src: testRegion/2 - 1, Len: 2})
		assert.Contains(t, h.done().Error.GetMessage(), "of a source of")
		h.read(2, 1, Segment{Dst: testRegion - 1, Len: 2})
		assert.Contains(t, h.done().Error.GetMessage(), "of a destination of")
		h.read(3, 9, Segment{Len: 1})
		assert.Contains(t, h.done().Error.GetMessage(), "no connection 9")
		h.read(4, 1, Segment{Src: testRegion/2 - 1, Dst: testRegion - 1, Len: 1})
		assert.Equal(t, "reached", h.done().Error.GetMessage())
	})
}

func TestASmallReadDoesNotWaitForALargeOne(t *testing.T) {
	withSession(t, &scripted{read: slow}, func(t *testing.T, h fakeHost) {
		start := time.Now()
		h.read(1, 1, Segment{Len: 200 * testSlice})
		synctest.Wait()
		h.read(2, 1, Segment{Dst: 200 * testSlice, Len: 1})
		assert.EqualValues(t, 2, h.done().Id)
		assert.LessOrEqual(t, time.Since(start), 3*time.Millisecond)
		assert.EqualValues(t, 1, h.done().Id)
		assert.LessOrEqual(t, time.Since(start), 102*time.Millisecond, "two slices run side by side")
	})
}

func TestAFrozenPeerHoldsUpNoOtherAndShowsNoProgress(t *testing.T) {
	s := &scripted{read: func(ctx context.Context, peer string, _ Plan) error {
		if peer == "one" {
			<-ctx.Done()
		}
		return ctx.Err()
	}}
	withSession(t, s, func(t *testing.T, h fakeHost) {
		h.read(1, 1, Segment{Len: 100 * testSlice})
		h.read(2, 1, Segment{Len: 1})
		h.read(3, 2, Segment{Len: 100 * testSlice})
		done := h.done()
		assert.EqualValues(t, 3, done.Id)
		assert.Nil(t, done.Error)
		assert.Equal(t, []uint64{2}, h.moved())
		assert.Empty(t, h.moved())

		for id := uint64(2); id > 0; id-- {
			h.cancel(id)
			done = h.done()
			assert.Equal(t, id, done.Id)
			assert.Equal(t, pluginpb.Error_KIND_CANCELLED, done.Error.GetKind())
		}
	})
}

func TestAReadIsAnsweredOnlyWhenNoSliceOfItRuns(t *testing.T) {
	for name, stop := range map[string]func(fakeHost){
		"cancel": func(h fakeHost) { h.cancel(1) },
		"hangup": func(h fakeHost) {
			h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Hangup{Hangup: &pluginpb.Hangup{Conn: 1}}}
		},
		"another slice fails": nil,
	} {
		t.Run(name, func(t *testing.T) {
			var running, started atomic.Int32
			s := &scripted{read: func(context.Context, string, Plan) error {
				running.Add(1)
				defer running.Add(-1)
				if started.Add(1) == 2 && stop == nil {
					return ErrPeerGone
				}
				time.Sleep(time.Second)
				return nil
			}}
			withSession(t, s, func(t *testing.T, h fakeHost) {
				h.read(1, 1, Segment{Len: 100 * testSlice})
				if synctest.Wait(); stop != nil {
					stop(h)
				}
				assert.NotNil(t, h.done().Error)
				assert.Zero(t, running.Load())
				assert.EqualValues(t, 2, started.Load())
			})
		})
	}
}

func TestNotStoppedIsNeverLostBehindAnotherError(t *testing.T) {
	var started atomic.Int32
	s := &scripted{read: func(ctx context.Context, _ string, _ Plan) error {
		if started.Add(1) == 2 {
			return ErrPeerGone
		}
		<-ctx.Done()
		return ErrNotStopped
	}}
	withSession(t, s, func(t *testing.T, h fakeHost) {
		h.read(1, 1, Segment{Len: 2 * testSlice})
		err := h.done().Error
		assert.True(t, err.GetNotStopped())
		assert.Equal(t, pluginpb.Error_KIND_PEER_GONE, err.GetKind())
	})
}

func TestDecodePlanChecksTheSourceAgainstOurRegions(t *testing.T) {
	regions := []Region{{Data: make([]byte, 100)}}
	for src, ok := range map[int]bool{90: true, 91: false, -1: false} {
		data, err := NewPlan(Segment{Src: src, Dst: 5000, Len: 10}).MarshalBinary()
		require.NoError(t, err)
		_, err = DecodePlan(data, regions)
		assert.Equal(t, ok, err == nil, "source %d: %v", src, err)
	}
}

func TestProgressShowsWithinASliceButNotBeyondIt(t *testing.T) {
	var landed chan int
	s := &scripted{read: func(ctx context.Context, _ string, _ Plan) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		for bytes := range landed {
			Progress(ctx, bytes)
		}
		return nil
	}}
	withSession(t, s, func(t *testing.T, h fakeHost) {
		landed = make(chan int)
		h.read(1, 1, Segment{Len: 100})
		for _, step := range []struct {
			bytes int
			moved []uint64
		}{{0, nil}, {60, []uint64{1}}, {-5, nil}, {60, []uint64{1}}, {1, nil}} {
			landed <- step.bytes
			synctest.Wait()
			assert.Equal(t, step.moved, h.moved(), "after %d more", step.bytes)
		}
		close(landed)
		assert.Nil(t, h.done().Error)
	})
	Progress(t.Context(), 1) // outside Serve
}

func TestLargeReadsGoInOrderWhileSmallOnesPassAndStopNone(t *testing.T) {
	withSession(t, &scripted{read: slow}, func(t *testing.T, h fakeHost) {
		start := time.Now()
		for id, slices := range []int{100, 100, 60, 20, 20, 20, 20, 20, 20, 20, 20, 2} {
			h.read(uint64(id), 1, Segment{Len: slices * testSlice})
		}
		var order []uint64
		took := map[uint64]time.Duration{}
		for range 12 {
			id := h.done().Id
			order, took[id] = append(order, id), time.Since(start)
		}
		assert.Equal(t, []uint64{11, 3, 4, 5, 6}, order[:5])
		assert.Less(t, took[0], took[9], "small reads held up the oldest")
		assert.InDelta(t, 100*time.Millisecond, took[0], float64(3*time.Millisecond), "the oldest has half of the turns")
		assert.Equal(t, []uint64{1, 2}, order[10:])
	})
}

func TestAPongSaysHowFarEachReadHasCome(t *testing.T) {
	s := &scripted{read: func(ctx context.Context, _ string, _ Plan) error {
		Progress(ctx, 10)
		return slow(ctx, "", Plan{})
	}}
	withSession(t, s, func(t *testing.T, h fakeHost) {
		h.read(1, 1, Segment{Len: 4 * testSlice})
		h.read(2, 1, Segment{Len: 4 * testSlice})
		time.Sleep(3 * time.Millisecond / 2)
		h.commands <- &pluginpb.Command{Kind: &pluginpb.Command_Ping{Ping: &pluginpb.Ping{}}}
		landed := (<-h.reports).GetPong().Landed
		require.Len(t, landed, 1)
		assert.Equal(t, []uint64{1, 2*testSlice + 20}, []uint64{landed[0].Id, landed[0].Bytes})
		h.done()
		h.done()
	})
}
