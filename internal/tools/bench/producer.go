package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"sync"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/tools/bench/limit"
	"github.com/kvhaul/kvhaul/internal/tools/pattern"
)

// service names the calls between the halves. It changes whenever they do.
const service = "kvhaul-bench-2"

// A producer is the half that offers. Its exported methods are the consumer's calls, for net/rpc.
type producer struct {
	ctx   context.Context
	local Local
	ip    string

	mu      sync.Mutex
	half    half
	offers  []rank // that of each offer whose event is still to come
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
	server.ServeConn(hangUpConn{conn, cancel})
	return p.Close(0, nil)
}

// A hangUpConn ends the calls in progress when the consumer goes, since the server waits for them.
type hangUpConn struct {
	net.Conn
	hungUp func()
}

func (c hangUpConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if err != nil {
		c.hungUp()
	}
	return n, err
}

// Yardsticks are what a producer has for measuring limits.
type Yardsticks struct {
	EmptyCalls string   // the address that answers them
	Sends      []string // its ways to send on a bare stream
}

// Opened is the answer to Open.
type Opened struct {
	Yardsticks
	// StartError is why the hosts did not start. As the call's error it would arrive as mere text,
	// and could not be told from any other.
	StartError string
}

// Open starts the hosts.
func (p *producer) Open(c HalfConfig, o *Opened) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	stopProfile, err := p.local.profile("producer", c.Transport)
	if err != nil {
		return err
	}
	p.closers = append(p.closers, stopProfile)
	h, err := openHalf(p.ctx, "producer", p.ip, c, p.local)
	if err != nil {
		o.StartError = err.Error()
		return nil
	}
	p.half, p.closers = h, append(p.closers, h.close)

	l, err := net.Listen("tcp", net.JoinHostPort(p.ip, "0"))
	if err != nil {
		return err
	}
	stop := limit.ServeEmptyCalls(l)
	p.closers = append(p.closers, func() error { stop(); return nil })
	o.Yardsticks = Yardsticks{EmptyCalls: l.Addr().String(), Sends: []string{"writev"}}
	if limit.CanSplice() {
		o.Sends = append(o.Sends, "vmsplice")
	}
	return nil
}

// An Order asks one of the producer's engines for a request, with the contents that Seed picks.
type Order struct {
	Request
	Engine int
	Seed   uint64
}

// Offer fills and offers a round's requests, and returns the tickets of each.
func (p *producer) Offer(orders []Order, tickets *[][]host.Ticket) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, e := range p.half {
		e.shuffle()
	}
	filling, placed := onAllCores(), make([]pattern.Request, len(orders))
	for i, o := range orders {
		placed[i] = p.half[o.Engine].place(o.offered(), o.Seed)
		p.half[o.Engine].everywhere(filling, placed[i], func(k rank, r pattern.Request) error {
			k.layout.Fill(k.Arena(), r)
			return nil
		})
	}
	if err := filling.Wait(); err != nil {
		return err
	}

	*tickets = make([][]host.Ticket, len(orders))
	for i, r := range placed {
		for _, k := range p.half[orders[i].Engine].ranks {
			ticket, err := k.Offer(host.Offer{ID: requestID(r.Seed), Blocks: r.Blocks, Tokens: r.Tokens, SkipTokens: r.SkipTokens})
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

// Usage returns what this half has taken so far.
func (p *producer) Usage(_ int, u *Usage) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	*u = p.half.usage()
	return nil
}

// RestartPlugins returns when every plugin has been killed and replaced.
func (p *producer) RestartPlugins(int, *int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.half.restartPlugins(p.ctx)
}

// Close ends the hosts, so that their memory is free before the next transport's is taken.
func (p *producer) Close(int, *int) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := len(p.closers) - 1; i >= 0; i-- {
		err = errors.Join(err, p.closers[i]())
	}
	p.half, p.closers = nil, nil
	return err
}

func requestID(seed uint64) string { return fmt.Sprintf("bench-%x", seed) }
