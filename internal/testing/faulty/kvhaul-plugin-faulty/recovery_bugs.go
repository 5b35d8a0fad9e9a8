package main

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
)

// recoveryBugs are like basicBugs, in code that mends a first fault. They show only at a second.
var recoveryBugs = map[faulty.Fault]func(*basic){
	"resumes-from-the-last-cut": resumes(func(ctx context.Context, landed *int, more int) context.Context {
		if *landed += more; *landed > more { // it adds the first attempt's bytes twice
			*landed += *landed - more
		}
		return ctx
	}),
	"resumes-without-its-context": resumes(func(ctx context.Context, landed *int, more int) context.Context {
		*landed += more
		return context.WithoutCancel(ctx)
	}),
	"shares-a-cancelled-redial": func(t *basic) {
		var failed error
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if failed == nil {
				failed = c.redial(ctx)
			}
			if failed != nil {
				return failed
			}
			return c.stream(ctx, p)
		}
	},
	// It keeps its socket after a cancel, and skips what was owed. But it remembers only the last debt.
	"drains-one-cancel": func(t *basic) {
		var owed int64
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if err := errors.Join(c.socket.SetDeadline(time.Time{}), c.ask(p)); err != nil {
				return err
			}
			defer context.AfterFunc(ctx, func() { _ = c.socket.SetDeadline(time.Now()) })()
			_, err := io.CopyN(io.Discard, c.socket, owed)
			owed = int64(p.Bytes())
			for s := range p.Segments() {
				if err == nil {
					var n int
					n, err = io.ReadFull(c.socket, t.memory[s.Dst:][:s.Len])
					owed -= int64(n)
				}
			}
			return errors.Join(ctx.Err(), err)
		}
	},
}

// resumes makes reads go on after a cut. After each, next updates how much has landed and gives the context to go on with.
func resumes(next func(ctx context.Context, landed *int, more int) context.Context) func(*basic) {
	return func(t *basic) {
		receive, more := t.receive, 0
		t.receive = func(r io.Reader, s sdk.Segment) error {
			err := receive(r, s)
			if err == nil {
				more += s.Len
			}
			return err
		}
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) (err error) {
			for try, landed := 0, 0; try < 6 && landed < p.Bytes(); try++ {
				more = 0
				if err = c.stream(ctx, p.After(landed)); err == nil || ctx.Err() != nil {
					return err
				}
				ctx = next(ctx, &landed, more)
			}
			return err
		}
	}
}
