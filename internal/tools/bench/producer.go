package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"slices"
	"sync"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/bench/limit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// service names the RPC protocol between consumer and producer. Change it whenever the calls change.
const service = "kvhaul-bench-3"

// A producer is the side that offers. Its exported methods are the consumer's calls, for net/rpc.
type producer struct {
	ctx   context.Context
	local Local
	ip    string

	mu      sync.Mutex
	engines engineSet
	offers  []rank // the rank of each offer whose event is still to come
	closers []func() error
}

// runProducer serves one consumer, for one transport, until it hangs up.
func runProducer(ctx context.Context, conn net.Conn, ip string, local Local) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(ctx, func() { conn.Close() })
	p := &producer{ctx: ctx, local: local, ip: ip}
	server := rpc.NewServer()
	if err := server.RegisterName(service, p); err != nil {
		return err
	}
	server.ServeConn(cancelOnEOF{conn, cancel})
	return p.Close(0, nil)
}

// A cancelOnEOF cancels the calls in progress when the consumer disconnects. Otherwise the RPC
// server would wait for them.
type cancelOnEOF struct {
	net.Conn
	cancel func()
}

func (c cancelOnEOF) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if err != nil {
		c.cancel()
	}
	return n, err
}

// LimitSupport is what the producer offers for measuring limits.
type LimitSupport struct {
	EmptyCalls string   // the address of its gRPC server for empty calls
	Sends      []string // the system calls that it can send a bare stream with
}

// Opened is the answer to Open.
type Opened struct {
	Limits LimitSupport
	// StartError is why the hosts did not start. As the call's error it would arrive as mere text,
	// and could not be told from any other.
	StartError string
}

// Open starts the hosts.
func (p *producer) Open(c EngineConfig, o *Opened) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	stopProfile, err := p.local.profile("producer", c.Transport)
	if err != nil {
		return err
	}
	p.closers = append(p.closers, stopProfile)
	h, err := openEngines(p.ctx, "producer", p.ip, c, p.local)
	if err != nil {
		o.StartError = err.Error()
		return nil
	}
	p.engines, p.closers = h, append(p.closers, h.close)

	l, err := net.Listen("tcp", net.JoinHostPort(p.ip, "0"))
	if err != nil {
		return err
	}
	stop := limit.ServeEmptyCalls(l)
	p.closers = append(p.closers, func() error { stop(); return nil })
	o.Limits = LimitSupport{EmptyCalls: l.Addr().String(), Sends: []string{"writev"}}
	if limit.CanSplice() {
		o.Limits.Sends = append(o.Limits.Sends, "vmsplice")
	}
	return nil
}

// An Order asks one of the producer's engines for a request, with the contents that Seed picks.
type Order struct {
	Request
	Engine int
	Seed   uint64
	State  bool // with its state, if the model has one
}

// Offer fills and offers a round's requests, and returns the tickets of each.
func (p *producer) Offer(orders []Order, tickets *[][]host.Ticket) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.engines {
		e.shuffle()
	}
	filling, placed := newWorkerGroup(), make([]placement, len(orders))
	for i, o := range orders {
		o.Request = o.offered()
		placed[i] = p.engines[o.Engine].place(o)
		p.engines[o.Engine].forEachChunk(filling, placed[i], func(l *pattern.Layout, arena []byte, r pattern.Request) error {
			l.Fill(arena, r)
			return nil
		})
	}
	if err := filling.Wait(); err != nil {
		return err
	}

	*tickets = make([][]host.Ticket, len(orders))
	for i, o := range orders {
		plain, groups := p.engines[o.Engine].extents(placed[i])
		for _, k := range p.engines[o.Engine].ranks {
			ticket, err := k.Offer(host.Offer{ID: requestID(o.Seed), Blocks: plain.Blocks, Tokens: plain.Tokens, SkipTokens: plain.SkipTokens, Groups: groups})
			if err != nil {
				return err
			}
			(*tickets)[i] = append((*tickets)[i], ticket)
			p.offers = append(p.offers, k)
		}
	}
	return nil
}

// Settle waits for the round's offers to end, and fails unless all ended ok.
func (p *producer) Settle(int, *int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, k := range p.offers {
		event, err := k.Next(p.ctx)
		if err != nil {
			return err
		}
		if !event.OK() {
			return fmt.Errorf("an offer failed as %s: %s", event.Code, event.Cause)
		}
	}
	p.offers = nil
	return nil
}

// Usage returns the resources that the producer has used so far.
func (p *producer) Usage(_ int, u *Usage) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	*u = p.engines.usage()
	return nil
}

// RestartPlugins returns when every plugin has been killed and replaced.
func (p *producer) RestartPlugins(int, *int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.engines.restartPlugins(p.ctx)
}

// Close ends the hosts, so that their memory is free before the next transport's is taken.
func (p *producer) Close(int, *int) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, closer := range slices.Backward(p.closers) {
		err = errors.Join(err, closer())
	}
	p.engines, p.closers = nil, nil
	return err
}

func requestID(seed uint64) string { return fmt.Sprintf("bench-%x", seed) }
