package capi

import (
	"errors"
	"iter"
	"slices"
	"unsafe"
)

// Local stands for the agent's own memory where a peer's name is asked for.
const Local = ""

// newList builds a descriptor list, which the caller destroys.
func (l *Library) newList(spans iter.Seq[Span]) (uintptr, error) {
	var list uintptr
	if err := l.createList.call(memDRAM, uintptr(unsafe.Pointer(&list))); err != nil {
		return 0, err
	}
	for s := range spans {
		if err := l.addDesc.call(list, uintptr(s.Addr), uintptr(s.Len), 0); err != nil {
			l.destroyList.release(list)
			return 0, err
		}
	}
	return list, nil
}

// List is a list of spans that NIXL has resolved ahead of the transfers that
// pick from it by index.
//
// It points into the peer's metadata. Once that has been unloaded the list may
// only be released: if the same peer is added again, NIXL takes the old list
// and follows the stale pointers.
type List struct {
	agent  *Agent
	handle uintptr
}

// Prepare resolves spans of the named peer, or of Local.
func (a *Agent) Prepare(peer string, spans iter.Seq[Span]) (*List, error) {
	list, err := a.lib.newList(spans)
	if err != nil {
		return nil, err
	}
	defer a.lib.destroyList.release(list)
	p := &List{agent: a}
	if err := a.lib.prepareList.call(a.handle, uintptr(cString(peer)), list, uintptr(unsafe.Pointer(&p.handle)), 0); err != nil {
		return nil, err
	}
	return p, nil
}

// Release frees the list. Transfers made from it are not affected.
func (p *List) Release() {
	p.agent.lib.releasePrepared.release(p.agent.handle, p.handle)
}

// Transfer is one read. Its methods must not run concurrently.
type Transfer struct {
	agent  *Agent
	handle uintptr
}

// NewRead makes a transfer of each span of remote into the same one of local.
func (a *Agent) NewRead(peer string, local, remote []Span) (*Transfer, error) {
	to, err := a.lib.newList(slices.Values(local))
	if err != nil {
		return nil, err
	}
	defer a.lib.destroyList.release(to)
	from, err := a.lib.newList(slices.Values(remote))
	if err != nil {
		return nil, err
	}
	defer a.lib.destroyList.release(from)
	t := &Transfer{agent: a}
	err = a.lib.createRequest.call(a.handle, opRead, to, from, uintptr(cString(peer)), uintptr(unsafe.Pointer(&t.handle)), 0)
	if err != nil {
		return nil, err
	}
	return t, nil
}

// NewPreparedRead is NewRead for spans given as indices into prepared lists.
// NIXL merges runs that are consecutive on both sides.
func (a *Agent) NewPreparedRead(local *List, to []int32, remote *List, from []int32) (*Transfer, error) {
	if len(to) == 0 || len(to) != len(from) {
		return nil, errors.New("a read needs as many sources as destinations, and at least one")
	}
	t := &Transfer{agent: a}
	err := a.lib.makeRequest.call(a.handle, opRead,
		local.handle, uintptr(unsafe.Pointer(&to[0])), uintptr(len(to)),
		remote.handle, uintptr(unsafe.Pointer(&from[0])), uintptr(len(from)),
		uintptr(unsafe.Pointer(&t.handle)), 0)
	if err != nil {
		return nil, err
	}
	return t, nil
}

// Post starts the transfer, and may block for all of it. After an error a part
// of it may be under way.
func (t *Transfer) Post() (done bool, err error) {
	return t.agent.lib.post.poll(t.agent.handle, t.handle, 0)
}

// Poll moves a posted transfer along and reports whether it has finished.
func (t *Transfer) Poll() (done bool, err error) {
	return t.agent.lib.requestStatus.poll(t.agent.handle, t.handle)
}

// Release frees the transfer. It does not stop one that is in progress.
func (t *Transfer) Release() {
	t.agent.lib.releaseRequest.release(t.agent.handle, t.handle)
	t.agent.lib.destroyRequest.release(t.handle)
}
