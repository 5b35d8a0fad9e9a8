package core

import (
	"slices"
	"time"
)

// Live counts the requests that have not ended.
type Live struct{ Offers, Holds, Pulls int }

// Live returns the present counts.
func (b *Book) Live() Live { return Live{b.live[Offer], b.live[Hold], b.live[Pull]} }

// A Description says what a live request is doing. host.Request documents its fields.
type Description struct {
	ID, Op, Phase     string
	Age               time.Duration
	Peers             []string
	Transport         string
	Bytes, TotalBytes int
}

// Requests describes the requests that have not ended, of all callers.
func (b *Book) Requests() (all []Description) {
	live := Sorted(b.evicted) // these may have no account any more, but can still write
	for _, a := range b.accounts() {
		live = append(live, slices.DeleteFunc(Sorted(a.ids), func(r *Request) bool { return r.ended || r.eviction != 0 })...)
	}
	for _, r := range live {
		d := r.Role.Describe()
		d.ID, d.Age = r.ID, b.clock.Now()-r.began
		all = append(all, d)
	}
	return all
}

func (b *Book) retained() int {
	n := len(b.evicted)
	for _, a := range b.accounts() {
		n += len(a.ids) + len(a.events) + a.blocks
	}
	for _, group := range b.blocks {
		for _, users := range group.users {
			if users != 0 {
				n++
			}
		}
	}
	return n
}
