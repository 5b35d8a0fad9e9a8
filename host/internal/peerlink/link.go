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
	"google.golang.org/grpc/status"

	"github.com/kvhaul/kvhaul/host/internal/peerpb"
	"github.com/kvhaul/kvhaul/internal/plugin/outbox"
)

const (
	maxMessage = 32 << 20
	// A fixed flow-control window spares gRPC the pings with which it would measure the link.
	window = 1 << 20
	// flushTime is how long a closed link waits for the other end to take its last messages.
	flushTime = 500 * time.Millisecond
)

// A Link is a consumer's end.
type Link struct {
	requests *outbox.Outbox[*peerpb.Request]
	ctx      context.Context
	cut      context.CancelFunc
}

// NewLink returns a link that queues what is sent until Run has connected it.
func NewLink() *Link {
	l := &Link{requests: outbox.New[*peerpb.Request]()}
	l.ctx, l.cut = context.WithCancel(context.Background())
	return l
}

// Send queues a request.
func (l *Link) Send(m *peerpb.Request) { l.requests.Put(m) }

// Close makes Run return soon, after delivering what is queued if the producer takes it.
func (l *Link) Close() {
	l.requests.Close()
	time.AfterFunc(flushTime, l.cut)
}

// Run connects and passes replies to receive until the link ends, and returns why it did.
// It has no deadline of its own: the owner closes a link that stays silent.
func (l *Link) Run(t *Trust, address string, receive func(*peerpb.Reply)) error {
	var sending sync.WaitGroup
	defer sending.Wait()
	defer l.cut()

	// We dial ourselves, because gRPC would reduce the reason for a failure to text, and redial.
	conn, err := t.dial(l.ctx, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	// Closing the socket itself never waits for a frozen peer, as a TLS or gRPC goodbye would.
	socket := conn.(interface{ NetConn() net.Conn }).NetConn()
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
	defer socket.Close()

	stream, err := peerpb.NewPeerClient(client).Link(l.ctx)
	if err != nil {
		return errors.New(status.Convert(err).Message())
	}
	sending.Go(func() {
		if err := l.requests.Run(l.ctx, stream.Send); errors.Is(err, outbox.ErrFull) {
			l.cut()
		}
		_ = stream.CloseSend() // it always returns nil
	})
	for {
		reply, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return errors.New("it closed the link")
		} else if err != nil {
			return errors.New(status.Convert(err).Message())
		}
		receive(reply)
	}
}
