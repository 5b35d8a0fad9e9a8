package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"strings"
	"time"

	"github.com/kvhaul/kvhaul/internal/tools/bench/limit"
)

// A limit is measured on as many bytes as the round before it, within these bounds.
const (
	minLimitBytes = 64 << 20
	maxLimitBytes = 512 << 20
)

// limitKind returns the kind of limit that the transport is compared with. One that can reach other machines is taken
// to go through the network stack on this one too, unless it says that it reads shared memory, as nixl may.
func (c *consumer) limitKind() string {
	switch plugin := c.engine.ranks[0].plugin(); {
	case c.Limit != "":
		return c.Limit
	case plugin.LocalOnly || c.Connect == "" && strings.Contains(plugin.Detail, "/memory "):
		return LimitCopy
	}
	return LimitTCP
}

// measureLimit moves about that many bytes through the arenas by each bare method, and adds the
// timings to samples. The fastest method's median is the limit.
func (c *consumer) measureLimit(ctx context.Context, bytes int, samples map[string][]sample) error {
	arenas, cores := engineSet{c.engine}.arenas(), runtime.GOMAXPROCS(0)
	size := len(arenas[0]) * len(arenas)
	count := max(min(max(bytes, minLimitBytes), maxLimitBytes, size/2)/c.pieceBytes, 1)
	bytes = count * c.pieceBytes

	if c.limitKind() == LimitCopy {
		for method := range limit.Copies {
			pieces := limit.Pieces(arenas, c.pieceBytes, 2*count)
			took := limit.Copy(method, pieces[:count], pieces[count:], cores)
			name := fmt.Sprintf("%s copy on %d threads", method, cores)
			samples[name] = append(samples[name], sample{bytes, took})
		}
		return nil
	}
	for _, method := range c.limitSupport.Sends {
		streams := min(2*cores, 16)
		took, err := c.bareTCP(ctx, method, streams, limit.Pieces(arenas, c.pieceBytes, count))
		if err != nil {
			return fmt.Errorf("measuring the TCP limit: %w", err)
		}
		name := fmt.Sprintf("%s and readv on %d streams", method, streams)
		samples[name] = append(samples[name], sample{bytes, took})
	}
	return nil
}

// Streams asks the producer to open Count connections to Address, write Token on each when it is
// ready, and send pieces of its arenas. Way is the system call, one of LimitSupport.Sends.
type Streams struct {
	Address, Token, Way string
	Count               int
	Pieces, PieceBytes  int
}

func (c *consumer) bareTCP(ctx context.Context, method string, count int, pieces [][]byte) (time.Duration, error) {
	l, err := net.Listen("tcp", net.JoinHostPort(c.producer.ip, "0"))
	if err != nil {
		return 0, err
	}
	defer l.Close()
	order := Streams{Address: l.Addr().String(), Token: rand.Text(), Way: method, Count: count, Pieces: len(pieces), PieceBytes: len(pieces[0])}
	sent := make(chan error, 1)
	go func() {
		err := c.producer.call(ctx, "SendBare", order, nil)
		l.Close()
		sent <- err
	}()

	streams, err := acceptStreams(ctx, l, order)
	var took time.Duration
	if err == nil {
		stop := context.AfterFunc(ctx, func() { closeStreams(streams) })
		took, err = limit.Receive(streams, pieces)
		stop()
	}
	closeStreams(streams)
	return took, errors.Join(<-sent, err)
}

// acceptStreams returns the producer's connections in the order that it made them.
func acceptStreams(ctx context.Context, l net.Listener, order Streams) (streams []*net.TCPConn, err error) {
	for len(streams) < order.Count && ctx.Err() == nil {
		conn, err := l.Accept()
		if err != nil {
			return streams, err
		}
		token := make([]byte, len(order.Token))
		_ = conn.SetDeadline(time.Now().Add(dialTimeout)) // the read reports a closed connection
		if _, err := io.ReadFull(conn, token); err != nil || string(token) != order.Token {
			conn.Close()
			continue
		}
		_ = conn.SetDeadline(time.Now().Add(waitTimeout))
		streams = append(streams, conn.(*net.TCPConn))
	}
	return streams, ctx.Err()
}

// SendBare is the producer's end of bareTCP.
func (p *producer) SendBare(order Streams, _ *int) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	pieces := limit.Pieces(p.engines.arenas(), order.PieceBytes, order.Pieces)
	if len(pieces) < order.Pieces {
		return errors.New("one of the consumer's pieces is larger than an arena here: give a larger --arena")
	}
	var streams []*net.TCPConn
	defer func() { closeStreams(streams) }()
	dialing, cancel := context.WithTimeout(p.ctx, dialTimeout)
	defer cancel()
	for range order.Count {
		conn, err := limit.Dial(dialing, order.Address)
		if err != nil {
			return err
		}
		streams = append(streams, conn.(*net.TCPConn))
		_ = conn.SetDeadline(time.Now().Add(waitTimeout)) // the write reports a closed connection
		if _, err := io.WriteString(conn, order.Token); err != nil {
			return err
		}
	}
	defer context.AfterFunc(p.ctx, func() { closeStreams(streams) })()
	return limit.Send(streams, pieces, order.Way == "vmsplice")
}

func closeStreams(streams []*net.TCPConn) {
	for _, s := range streams {
		s.Close()
	}
}
