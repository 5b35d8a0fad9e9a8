package peerlink

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/outbox"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

// A Handler receives the inbound links. For each it gets Connected, the requests, then Disconnected.
type Handler interface {
	Connected(c *Consumer)
	Request(c *Consumer, m *peerpb.Request)
	Disconnected(c *Consumer)
}

// A Consumer is the producer's end of a link: an inbound connection from one consumer.
type Consumer struct {
	// ID is for the Handler to set.
	ID      uint64
	replies *outbox.Outbox[*peerpb.Reply]
	socket  net.Conn
	key     string // the public key whose secret it has proven to know
}

// Reply queues a message.
func (c *Consumer) Reply(m *peerpb.Reply) { c.replies.Put(m) }

// Close ends the link.
func (c *Consumer) Close() { c.socket.Close() }

// A Server accepts links.
type Server struct {
	peerpb.UnimplementedPeerServer
	handler Handler
	gate    *gate.Server
	grpc    *grpc.Server
	serving sync.WaitGroup
	closing context.Context
	close   context.CancelFunc
}

// Serve starts to accept links from l, which it then owns. A connection gets to gRPC only after
// it has proven the secret, and is closed if it then has no link for the stall time.
func Serve(l net.Listener, pool *gate.Pool, trust func() *Trust, stall time.Duration, h Handler) *Server {
	s := &Server{handler: h, grpc: grpc.NewServer(
		grpc.MaxRecvMsgSize(maxMessage), grpc.MaxConcurrentStreams(1), grpc.WaitForHandlers(true),
		grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window),
		grpc.ConnectionTimeout(max(stall, time.Second)),
		grpc.KeepaliveParams(keepalive.ServerParameters{MaxConnectionIdle: max(stall, time.Second)}),
	)}
	s.closing, s.close = context.WithCancel(context.Background())
	peerpb.RegisterPeerServer(s.grpc, s)

	authenticated := newConnListener(l.Addr())
	s.serving.Go(func() { _ = s.grpc.Serve(authenticated) }) // it fails only by being stopped
	s.gate = pool.ServeFunc(l, func(c net.Conn) (net.Conn, error) { return trust().accept(c) }, authenticated.serve)
	return s
}

// Close ends every link and waits for the handler's last calls. It first delivers the replies
// that are queued, since the last of them may be the confirm that a drain was waiting for.
func (s *Server) Close() error {
	s.close()
	stopped := make(chan struct{})
	s.serving.Go(func() {
		defer close(stopped)
		s.grpc.GracefulStop()
	})
	select {
	case <-stopped:
	case <-time.After(flushTimeout):
	}
	err := s.gate.Close() // this ends whatever gRPC is still waiting for
	s.serving.Wait()
	return err
}

// Link serves one consumer. gRPC sends all that it has been given once this returns.
func (s *Server) Link(stream peerpb.Peer_LinkServer) error {
	conn := connOf(stream.Context())
	c := &Consumer{replies: outbox.New[*peerpb.Reply](), socket: conn.NetConn(), key: keyOf(conn.ConnectionState())}
	defer context.AfterFunc(s.closing, c.replies.Close)()
	s.handler.Connected(c)
	s.serving.Go(func() {
		defer s.handler.Disconnected(c)
		defer c.replies.Close()
		for {
			m, err := stream.Recv()
			if err != nil {
				return
			}
			s.handler.Request(c, m)
		}
	})
	if err := c.replies.Run(stream.Context(), stream.Send); errors.Is(err, outbox.ErrFull) {
		c.Close()
	}
	return nil
}
