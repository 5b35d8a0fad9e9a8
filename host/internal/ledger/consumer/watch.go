package consumer

import (
	"fmt"

	"github.com/kvhaul/kvhaul/host/internal/ledger/core"
)

// A watch is a request that ends ok once the offers of a hold can be read whole. An engine that is short of
// blocks can thus give them only to pulls that wait for nothing. The hold's deadline bounds it too.
type watch struct {
	*core.Request
	hold *pull
}

// Watch begins a watch of the live hold with the id hold.
func (s *Side) Watch(by core.Caller, id, hold string) error {
	a, err := s.book.Account(by)
	if err != nil {
		return err
	}
	if err := s.book.Admit(a, id, hold, nil); err != nil {
		return err
	}
	p := holdOf(a, hold)
	if p == nil || p.watch != nil {
		return fmt.Errorf("%w: there is no live hold %q, or it has a watch already", core.ErrConflict, hold)
	}
	p.watch = &watch{hold: p}
	p.watch.Request = a.NewRequest(id, p.watch)
	s.book.Begin(p.watch.Request, core.Watch, nil)
	p.advance()
	return nil
}

// end may be called on nil.
func (w *watch) end(f core.Failure) {
	if w != nil {
		w.hold.watch = nil
		w.hold.side.book.End(w.Request, core.Event{Op: "watch", Code: f.Code, Cause: f.Cause})
	}
}

func (w *watch) Abort(f core.Failure) { w.end(f) }

func (w *watch) Describe() core.Description {
	return core.Description{Op: "watch", Phase: "waiting", Peers: w.hold.peers()}
}
