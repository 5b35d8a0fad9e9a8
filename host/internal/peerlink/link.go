package peerlink

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/outbox"
)

const (
	maxMessage = 32 << 20
	// A fixed flow-control window turns off gRPC's bandwidth-estimation pings.
	window = 1 << 20
	// flushTimeout is how long a closed link waits for the other end to take its last messages.
	flushTimeout = 500 * time.Millisecond
)

// A Link is the consumer's end of a link: an outbound connection to one producer.
type Link struct {
	requests *outbox.Outbox[*peerpb.Request]
	ctx      context.Context
	cancel   context.CancelFunc
}

// NewLink returns a link that queues what is sent until Run has connected it.
func NewLink() *Link {
	l := &Link{requests: outbox.New[*peerpb.Request]()}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	return l
}

// Send queues a request.
func (l *Link) Send(m *peerpb.Request) { l.requests.Put(m) }

// Close makes Run return soon, after delivering what is queued if the producer takes it.
func (l *Link) Close() {
	l.requests.Close()
	time.AfterFunc(flushTimeout, l.cancel)
}

// Run connects and passes replies to receive until the link ends, and returns why it did.
// It has no deadline of its own: the owner closes a link that stays silent. Since a handshake or
// one long reply can take a while on a slow network, alive is called now and then while they advance.
func (l *Link) Run(t *Trust, address string, alive func(), receive func(*peerpb.Reply)) error {
	var sending sync.WaitGroup
	defer sending.Wait()
	defer l.cancel()

	// We dial ourselves, because gRPC would reduce the reason for a failure to text, and redial.
	conn, err := t.dial(l.ctx, address, alive)
	if err != nil {
		return t.explain(address, err)
	}
	defer conn.Close()
	once := make(chan net.Conn, 1)
	once <- conn
	close(once)
	client, err := grpc.NewClient("passthrough:///kvhaul",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if c, ok := <-once; ok {
				return c, nil
			}
			return nil, errors.New("the connection was closed")
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // conn is TLS already
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxMessage)),
		grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window),
		grpc.WithDisableRetry(),
	)
	if err != nil {
		return err
	}
	defer client.Close()
	defer conn.socket.Close() // this never blocks on a frozen peer, as a TLS or gRPC shutdown could

	stream, err := peerpb.NewPeerClient(client).Link(l.ctx)
	if err != nil {
		return broken(err)
	}
	sending.Go(func() {
		if err := l.requests.Run(l.ctx, stream.Send); errors.Is(err, outbox.ErrFull) {
			l.cancel()
		}
		_ = stream.CloseSend() // it always returns nil
	})
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return errors.New("it closed the link")
		} else if err != nil {
			return broken(err)
		}
		receive(reply)
	}
}

// A watchedConn calls alive when bytes arrive, at most once in aliveEvery.
type watchedConn struct {
	net.Conn
	alive func()
	last  time.Time
}

const aliveEvery = 50 * time.Millisecond

func (c *watchedConn) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if n > 0 && time.Since(c.last) >= aliveEvery {
		c.last = time.Now()
		c.alive()
	}
	return n, err
}
