package sidecar

import (
	"math"
	"net/http"
	"time"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

func (s *handler) offer(caller *host.Host, r *http.Request) (any, error) {
	var body api.Offer
	if err := s.bodies.decode(r, &body); err != nil {
		return nil, err
	}
	o, err := toOffer(body)
	if err != nil {
		return nil, err
	}
	var ticket host.Ticket
	err = s.ifStillThere(r, func() (err error) {
		ticket, err = caller.Offer(o)
		return err
	})
	return api.Offered{Ticket: ticket}, err
}

func (s *handler) extend(caller *host.Host, r *http.Request) (any, error) {
	var body api.Extension
	if err := s.bodies.decode(r, &body); err != nil {
		return nil, err
	}
	_, id := routeOf(r.URL.Path)
	if body.ID != "" && body.ID != id {
		return nil, invalidf("the path has the id %.80q, and the body %.80q", id, body.ID)
	}
	body.ID = id
	o, err := toOffer(api.Offer(body))
	if err != nil {
		return nil, err
	}
	return nil, s.ifStillThere(r, func() error { return caller.Extend(o) })
}

func toOffer(o api.Offer) (host.Offer, error) {
	if o.Groups == nil && o.Blocks == nil && !o.Open {
		return host.Offer{}, errNoBlocks
	}
	groups, err := extents(o.Groups, func(name string, e api.Extent) (host.Extent, error) {
		if e.Tokens == nil {
			return host.Extent{}, invalidf("groups[%.80q].tokens is required", name)
		}
		return host.Extent{Blocks: e.Blocks, Tokens: *e.Tokens, SkipTokens: e.SkipTokens, FirstBlock: e.FirstBlock}, nil
	})
	return host.Offer{
		ID: o.ID, Blocks: o.Blocks, Tokens: o.Tokens, SkipTokens: o.SkipTokens, FirstBlock: o.FirstBlock, Groups: groups, Key: o.Key,
		Open: o.Open, PartOf: o.PartOf, Note: o.Note,
	}, err
}

func (s *handler) hold(caller *host.Host, r *http.Request) (any, error) {
	var h api.Hold
	if err := s.bodies.decode(r, &h); err != nil {
		return nil, err
	}
	return nil, caller.Hold(host.Hold{
		ID: h.ID, Tickets: h.Tickets, Timeout: milliseconds(h.TimeoutMS), OfferWait: milliseconds(h.OfferWaitMS), Note: h.Note, PartOf: h.PartOf,
	})
}

func (s *handler) watch(caller *host.Host, r *http.Request) (any, error) {
	var w api.Watch
	if err := s.bodies.decode(r, &w); err != nil {
		return nil, err
	}
	return nil, caller.Watch(w.ID, w.Hold)
}

func (s *handler) pull(caller *host.Host, r *http.Request) (any, error) {
	var p api.Pull
	if err := s.bodies.decode(r, &p); err != nil {
		return nil, err
	}
	if p.Groups == nil && p.Blocks == nil {
		return nil, errNoBlocks
	}
	plain, err := toPull("", api.Extent{Blocks: p.Blocks, Tokens: p.Tokens, SkipTokens: p.SkipTokens})
	if err != nil {
		return nil, err
	}
	groups, err := extents(p.Groups, toPull)
	if err != nil {
		return nil, err
	}
	pull := host.Pull{
		ID: p.ID, Tickets: p.Tickets, Blocks: plain.Blocks, Tokens: plain.Tokens, SkipTokens: plain.SkipTokens,
		Groups: groups, Timeout: milliseconds(p.TimeoutMS), OfferWait: milliseconds(p.OfferWaitMS), Note: p.Note, PartOf: p.PartOf,
	}
	return nil, s.ifStillThere(r, func() error { return caller.Pull(pull) })
}

var errNoBlocks = invalidf("blocks is required, or else groups")

func extents(groups map[string]api.Extent, convert func(string, api.Extent) (host.Extent, error)) (all map[string]host.Extent, err error) {
	if groups != nil {
		all = make(map[string]host.Extent, len(groups))
	}
	for name, e := range groups {
		if all[name], err = convert(name, e); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func toPull(_ string, e api.Extent) (host.Extent, error) {
	out := host.Extent{Blocks: e.Blocks, Tokens: host.AllTokens, SkipTokens: e.SkipTokens, FirstBlock: e.FirstBlock}
	switch {
	case e.Tokens == nil:
	case *e.Tokens == 0 && e.SkipTokens != 0:
		return out, invalidf("skip_tokens is %d and tokens is 0: leave tokens out to pull all that were offered", e.SkipTokens)
	default:
		out.Tokens = host.Exactly(*e.Tokens)
	}
	return out, nil
}

// milliseconds saturates, so that a huge number cannot overflow to a valid duration.
func milliseconds(n int) time.Duration {
	const most = math.MaxInt64 / time.Millisecond
	return max(-most, min(time.Duration(n), most)) * time.Millisecond
}
