package conformance

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
)

// A network stands between plugins. Each plugin is told to listen on one loopback address and to
// advertise another, on which the network listens and passes bytes on as the check sees fit.
type network struct {
	prefix  string // of its addresses, which nothing else on the machine is likely to use
	hosts   int
	relays  []*relay
	running sync.WaitGroup
	acting  atomic.Int32 // the traps that have sprung and not yet acted

	mu         sync.Mutex
	released   sync.Cond
	links      []*tcpLink          // those that are open, oldest first
	recordings map[link]*recording // of the connections that begin while this is not nil
	accepted   int
	carried    [2]int // bytes, by direction
	shape      func(w io.Writer, b []byte) error
	trap       *trap
	held       bool
	closed     bool
}

// A direction is one of a connection's two.
type direction int

const (
	up   direction = iota // from the side that connected
	down                  // to it
)

func (d direction) String() string { return [...]string{"to the source", "from the source"}[d] }

// A trap acts on the connection on which the given number of bytes in a direction runs out.
type trap struct {
	direction direction
	left      int
	act       func(link)
	sprung    chan struct{} // closed once it has acted
}

func newTrap(d direction, after int, act func(link)) *trap {
	return &trap{d, after, act, make(chan struct{})}
}

// A relay forwards one advertised port.
type relay struct {
	from, to port
	listener io.Closer
}

// A link is what a trap can act on: a tcpLink or a flow.
type link interface {
	finish()
	reset()
}

// A recording is the first bytes that a reader has sent on one connection.
type recording struct {
	to    netip.AddrPort
	bytes []byte
}

// A tcpLink is a connection that a relay has taken, and the one that it has made for it.
type tcpLink struct {
	ends     [2]*net.TCPConn // by the direction of the bytes that are read from it
	finished atomic.Bool     // what still comes is dropped
}

func newNetwork() *network {
	n := &network{prefix: fmt.Sprintf("127.%d.%d.", 1+rand.IntN(250), rand.IntN(250))}
	n.released.L = &n.mu
	return n
}

func (n *network) newHost() (bind, advertise string) {
	n.hosts = n.hosts%100 + 1
	return fmt.Sprint(n.prefix, n.hosts), fmt.Sprint(n.prefix, 100+n.hosts)
}

// open has the relay accept connections, until its listener is closed.
func (n *network) open(r *relay) (err error) {
	if !slices.Contains(n.relays, r) {
		defer func() {
			if err == nil {
				n.relays = append(n.relays, r)
			}
		}()
	}
	if r.to.udp {
		return n.openDatagrams(r)
	}
	l, err := net.Listen("tcp", r.from.String())
	if err != nil {
		return err
	}
	r.listener = l
	to := r.to.AddrPort
	n.running.Go(func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			n.running.Go(func() { n.join(c.(*net.TCPConn), to) })
		}
	})
	return nil
}

func (n *network) join(c *net.TCPConn, to netip.AddrPort) {
	other, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(to))
	if err != nil {
		c.Close()
		return
	}
	_ = other.SetReadBuffer(256 * kib) // so that a source feels a network that is slow
	l := &tcpLink{ends: [2]*net.TCPConn{c, other}}
	defer c.Close()
	defer other.Close()
	n.mu.Lock()
	closed := n.closed
	n.links = append(n.links, l)
	n.accepted++
	if n.recordings != nil {
		n.recordings[l] = &recording{to: to}
	}
	n.mu.Unlock()
	if closed {
		return
	}

	var pumps sync.WaitGroup
	pumps.Go(func() { n.pump(l, up) })
	n.pump(l, down)
	pumps.Wait()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.links = slices.DeleteFunc(n.links, func(open *tcpLink) bool { return open == l })
}

func (n *network) pump(l *tcpLink, d direction) {
	from, to := l.ends[d], l.ends[1-d]
	buffer := make([]byte, 32*kib)
	for {
		size, err := from.Read(buffer)
		if errors.Is(err, io.EOF) {
			_ = to.CloseWrite() // if it is broken, the other pump finds out
			return
		}
		if err != nil || !l.finished.Load() && n.pass(l, d, buffer[:size]) != nil && !l.finished.Load() {
			l.reset()
			return
		}
	}
}

func (n *network) pass(l *tcpLink, d direction, b []byte) (err error) {
	if d == up {
		n.change(func() {
			if said := n.recordings[l]; said != nil && len(said.bytes) < 64*kib {
				said.bytes = append(said.bytes, b...)
			}
		})
	}
	for len(b) > 0 && err == nil {
		size, shape, sprung := n.admit(d, len(b))
		if shape != nil {
			err = shape(l.ends[1-d], b[:size])
		} else {
			_, err = l.ends[1-d].Write(b[:size])
		}
		if b = b[size:]; sprung != nil {
			n.spring(sprung, l)
			if l.finished.Load() { // what is left of it must not spring the next trap
				return nil
			}
		}
	}
	return err
}

func (n *network) spring(t *trap, l link) {
	t.act(l)
	close(t.sprung)
	n.acting.Add(-1)
}

// admit waits while the network is held. It says how many bytes may pass and how, and what then.
func (n *network) admit(d direction, size int) (int, func(io.Writer, []byte) error, *trap) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for n.held {
		n.released.Wait()
	}
	var sprung *trap
	if t := n.trap; t != nil && t.direction == d {
		if t.left < size {
			size, sprung, n.trap = t.left, t, nil
			n.acting.Add(1)
		}
		t.left -= size
	}
	n.carried[d] += size
	return size, n.shape, sprung
}

// reset ends the link as a crash would.
func (l *tcpLink) reset() {
	l.finished.Store(true)
	for _, end := range l.ends {
		_ = end.SetLinger(0) // it may be closed already
		end.Close()
	}
}

// finish ends the link as if each side had closed it in good order.
func (l *tcpLink) finish() {
	l.finished.Store(true)
	for _, end := range l.ends {
		_ = end.CloseWrite() // it may be closed already
	}
}

// change runs f with the network's lock held.
func (n *network) change(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
	n.released.Broadcast()
}

func (n *network) arm(d direction, after int, act func(link)) *trap {
	t := newTrap(d, after, act)
	n.change(func() { n.trap = t })
	return t
}

// armAgain has the network act after each of so many more bytes. It returns the last of those traps.
func (n *network) armAgain(d direction, afters []int, act func(link)) (last *trap) {
	last = newTrap(d, afters[len(afters)-1], act)
	first := last
	for _, after := range slices.Backward(afters[:len(afters)-1]) {
		next := first
		first = newTrap(d, after, func(l link) {
			act(l)
			n.change(func() { n.trap = next })
		})
	}
	n.change(func() { n.trap = first })
	return last
}

// hold is an act that stops all bytes on all links, until mend.
func (n *network) hold(link) { n.change(func() { n.held = true }) }

// mend makes the network a plain one again.
func (n *network) mend() { n.change(func() { n.held, n.trap, n.shape = false, nil, nil }) }

// measure returns how many bytes pass in each direction while f runs.
func (n *network) measure(f func()) (carried [2]int) {
	n.change(func() { n.carried = [2]int{} })
	f()
	n.change(func() { carried = n.carried })
	return carried
}

func (n *network) close() {
	n.mend()
	for _, r := range n.relays {
		r.listener.Close()
	}
	n.change(func() {
		n.closed = true
		for _, l := range n.links {
			l.reset()
		}
	})
	n.running.Wait()
}
