package sdk

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/text/safelog"
)

// hostStream is the part of a gRPC stream that a session uses.
type hostStream interface {
	Recv() (*pluginpb.Command, error)
	Send(*pluginpb.Report) error
}

// A session carries out the host's commands, in order, on a transport. The goroutine that takes
// them never waits for the transport, so pings and cancels get through whatever it is doing.
type session struct {
	transport Transport
	limits    Limits
	sizes     []int // of our regions
	log       hclog.Logger
	strict    bool // the host is the conformance suite

	connections        map[uint64]*connection // by id, until the host hangs up; only run's goroutine uses it
	connectionsRunning sync.WaitGroup         // one goroutine for each
	unclosed           atomic.Int64           // how many of those there are
	reads              sync.Map               // id to *read, until it is answered

	sending sync.Mutex
	stream  hostStream
}

func newSession(t Transport, regions []Region, log hclog.Logger) *session {
	s := &session{transport: t, sizes: sizes(regions), log: log, connections: map[uint64]*connection{}}
	if l, ok := t.(Limiter); ok {
		s.limits = l.Limits()
	}
	if s.limits.SliceBytes <= 0 {
		s.limits.SliceBytes = 4 << 20
	}
	if s.limits.Parallel <= 0 {
		s.limits.Parallel = min(runtime.GOMAXPROCS(0), 8)
	}
	return s
}

// run serves the host until the stream ends, then closes the transport.
func (s *session) run(stream hostStream) error {
	s.stream = stream
	for {
		command, err := stream.Recv()
		if err != nil {
			break
		}
		s.handle(command)
	}
	for _, conn := range s.connections {
		conn.hangUp()
	}
	s.connectionsRunning.Wait()
	return s.transport.Close()
}

func (s *session) handle(command *pluginpb.Command) {
	switch c := command.Kind.(type) {
	case *pluginpb.Command_Dial:
		conn := newConnection(s, c.Dial)
		s.connections[c.Dial.Conn] = conn
		s.unclosed.Add(1)
		s.connectionsRunning.Go(func() {
			conn.run(c.Dial)
			s.unclosed.Add(-1)
		})
	case *pluginpb.Command_Hangup:
		if conn := s.connections[c.Hangup.Conn]; conn != nil {
			delete(s.connections, c.Hangup.Conn)
			conn.hangUp()
		}
	case *pluginpb.Command_Read:
		if conn := s.connections[c.Read.Conn]; conn == nil {
			s.done(c.Read.Id, fmt.Errorf("there is no connection %d", c.Read.Conn))
		} else if err := conn.start(c.Read); err != nil {
			s.done(c.Read.Id, err)
		}
	case *pluginpb.Command_Cancel:
		if r, ok := s.reads.Load(c.Cancel.Id); ok {
			r.(*read).connection.cancel(r.(*read))
		}
	case *pluginpb.Command_Ping:
		s.send(&pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: s.pong(c.Ping)}})
	}
}

// done sends a read's final reply.
func (s *session) done(id uint64, err error) {
	s.reads.Delete(id)
	s.send(&pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: id, Error: errorProto(err)}}})
}

func (s *session) send(r *pluginpb.Report) {
	s.sending.Lock()
	defer s.sending.Unlock()
	_ = s.stream.Send(r) // a broken stream ends run
}

func errorProto(err error) *pluginpb.Error {
	if err == nil {
		return nil
	}
	e := &pluginpb.Error{Message: safelog.Text(err.Error()), NotStopped: errors.Is(err, ErrNotStopped)}
	switch {
	case errors.Is(err, ErrUnreachable):
		e.Kind = pluginpb.Error_KIND_UNREACHABLE
	case errors.Is(err, ErrCorrupt):
		e.Kind = pluginpb.Error_KIND_CORRUPT
	case errors.Is(err, ErrPeerGone):
		e.Kind = pluginpb.Error_KIND_PEER_GONE
	case errors.Is(err, context.Canceled):
		e.Kind = pluginpb.Error_KIND_CANCELLED
	}
	return e
}
