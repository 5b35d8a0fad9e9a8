package hosttest

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

// Over makes the calls through a sidecar's HTTP API. Next works only for a host from Start.
func Over(t testing.TB, h *rig.Host) Calls { return sidecarCalls{h, t} }

type sidecarCalls struct {
	*rig.Host
	t testing.TB
}

func (s sidecarCalls) Offer(o host.Offer) (host.Ticket, error) {
	return s.Host.Offer(s.t.Context(), api.Offer{ID: o.ID, Blocks: o.Blocks, Tokens: o.Tokens, SkipTokens: o.SkipTokens, Key: o.Key})
}

func (s sidecarCalls) Hold(h host.Hold) error {
	return s.Host.Hold(s.t.Context(), api.Hold{ID: h.ID, Tickets: h.Tickets})
}

func (s sidecarCalls) Pull(p host.Pull) error {
	pull := api.Pull{ID: p.ID, Tickets: p.Tickets, Blocks: p.Blocks, SkipTokens: p.SkipTokens}
	if p.Tokens != host.AllTokens {
		pull.Tokens = &p.Tokens
	}
	return s.Host.Pull(s.t.Context(), pull)
}

func (s sidecarCalls) Cancel(id string) { require.NoError(s.t, s.Host.Cancel(s.t.Context(), id)) }

func (s sidecarCalls) Status() host.Status {
	status, err := s.Host.Status(s.t.Context())
	require.NoError(s.t, err)
	return status
}

func (s sidecarCalls) Next(context.Context) (host.Event, error) {
	e, ok := <-s.Endings()
	if !ok {
		return host.Event{}, host.ErrShutdown
	}
	return HostEvent(e), nil
}

// HostEvent converts a sidecar's event.
func HostEvent(e api.Event) host.Event {
	event := host.Event{ID: e.ID, Op: e.Op, Code: host.Code(e.Code), Cause: e.Cause, Transport: e.Transport, InvalidBlocks: e.InvalidBlocks}
	if e.Bytes != nil {
		event.Bytes = *e.Bytes
	}
	return event
}
