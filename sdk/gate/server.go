package gate

import (
	"net"
	"sync"
	"time"
)

const proofTimeout = 5 * time.Second

// A Server accepts connections and serves those that prove themselves.
//
// A connection has 5 s for its proof. At most 256 are unproven at once, or fewer where the [Pool] is small,
// and the rest wait in the listener's backlog. To let one of those in, an unproven connection is closed after
// 2 s, or after 250 ms if it is silent and no other has proven itself in that time. So a burst of peers do
// not close each other's connections, and 256 strangers delay a peer by at most that long.
//
// A server that finds no descriptor for 500 ms sends those who wait [ErrTurnedAway].
type Server struct {
	pool     *Pool
	listener net.Listener
	prove    func(net.Conn) (net.Conn, error)
	serve    func(net.Conn)
	running  sync.WaitGroup

	mu       sync.Mutex
	conns    map[net.Conn]bool
	unproven unproven
	closed   bool
}

// Serve starts to accept from l, which it then owns. It calls serve, on a goroutine of its own,
// for each connection that knows key, and closes the connection when serve returns.
func Serve(l net.Listener, key Key, serve func(net.Conn)) *Server {
	return NewPool(nil).Serve(l, key, serve)
}

// ServeFunc is Serve with a proof of the caller's own, such as a TLS handshake.
// The connection that prove returns is the one served.
func ServeFunc(l net.Listener, prove func(net.Conn) (net.Conn, error), serve func(net.Conn)) *Server {
	return NewPool(nil).ServeFunc(l, prove, serve)
}

// Serve is [Serve] for a server that takes its descriptors from p.
func (p *Pool) Serve(l net.Listener, key Key, serve func(net.Conn)) *Server {
	return p.ServeFunc(l, func(c net.Conn) (net.Conn, error) {
		_, err := key.Accept(c)
		return c, err
	}, serve)
}

// ServeFunc is [ServeFunc] for a server that takes its descriptors from p.
func (p *Pool) ServeFunc(l net.Listener, prove func(net.Conn) (net.Conn, error), serve func(net.Conn)) *Server {
	s := &Server{pool: p, listener: l, prove: prove, serve: serve, conns: map[net.Conn]bool{}}
	p.servers.Add(1)
	p.keepSpare()
	s.running.Go(func() {
		s.accept()
		if p.servers.Add(-1) == 0 {
			p.closeSpare()
		}
	})
	return s
}

// Close closes the listener and every connection, and waits for the calls of serve to return.
func (s *Server) Close() error {
	s.mu.Lock()
	s.closed = true
	for c := range s.conns {
		c.Close()
	}
	s.mu.Unlock()
	err := s.listener.Close()
	s.running.Wait()
	return err
}

func (s *Server) accept() {
	var starved time.Time // since when connections have waited for a descriptor
	for {
		c, err := s.listener.Accept()
		switch {
		case err != nil && s.isClosed(): // net.ErrClosed is no sign of that: QUIC gives it for a peer that has hung up
			return
		case Exhausted(err):
			if starved.IsZero() {
				starved = time.Now()
			}
			if !s.relieve(starved) {
				starved = time.Time{}
			}
		case err != nil:
			time.Sleep(acceptPause / 10)
		default:
			starved = time.Time{}
			s.pool.keepSpare()
			s.start(c)
		}
	}
}

func (s *Server) start(c net.Conn) {
	if s.admit(c) {
		s.running.Go(func() { s.handle(c) })
	} else {
		c.Close()
	}
}

func (s *Server) isClosed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.closed
}

func (s *Server) admit(c net.Conn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.closed && len(s.unproven.all) >= s.pool.maxUnproven() && !s.unproven.closeOverdue() {
		s.mu.Unlock()
		time.Sleep(time.Millisecond) // meanwhile the kernel's backlog holds the rest
		s.mu.Lock()
	}
	if s.closed {
		return false
	}
	s.unproven.add(c)
	s.conns[c] = true
	return true
}

func (s *Server) handle(c net.Conn) {
	var proven net.Conn
	err := c.SetDeadline(time.Now().Add(proofTimeout))
	if err == nil {
		proven, err = s.prove(c)
	}
	s.mu.Lock()
	s.unproven.remove(c, err == nil)
	s.mu.Unlock()

	if err == nil && c.SetDeadline(time.Time{}) == nil {
		s.serve(proven)
	}

	c.Close()
	s.mu.Lock()
	delete(s.conns, c)
	s.mu.Unlock()
}
