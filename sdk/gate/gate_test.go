package gate

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A pipeListener's connections are in memory, so a server on it can run in fake time.
type pipeListener struct {
	net.Listener
	accepts chan func() (net.Conn, error)
	closed  chan struct{}
	once    sync.Once
}

func newPipeListener() *pipeListener {
	return &pipeListener{accepts: make(chan func() (net.Conn, error)), closed: make(chan struct{})}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case accept := <-l.accepts:
		return accept()
	case <-l.closed:
		return nil, errors.New("a listener's own word for closed")
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) connect() net.Conn {
	ours, theirs := net.Pipe()
	l.accepts <- func() (net.Conn, error) { return theirs, nil }
	synctest.Wait()
	return ours
}

// echoServer runs test in fake time against a server that echoes, and counts whom it serves.
func echoServer(t *testing.T, test func(t *testing.T, l *pipeListener, key Key, served *atomic.Int32)) {
	synctest.Test(t, func(t *testing.T) {
		l, key := newPipeListener(), NewKey()
		var served atomic.Int32
		s := Serve(l, key, func(c net.Conn) {
			served.Add(1)
			_, _ = io.Copy(c, c)
		})
		test(t, l, key, &served)
		require.NoError(t, s.Close())
		assert.Empty(t, s.conns)
		assert.Empty(t, s.unproven.all)
	})
}

func echoes(c net.Conn) bool {
	if _, err := c.Write([]byte{7}); err != nil {
		return false
	}
	got := make([]byte, 1)
	_, err := c.Read(got)
	return err == nil && got[0] == 7
}

// hungUp reports whether the server has closed its end.
func hungUp(c net.Conn) bool {
	synctest.Wait()
	return errors.Is(c.SetDeadline(time.Time{}), io.ErrClosedPipe)
}

func TestAProvenPeerIsServedWithNoDeadline(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, key Key, _ *atomic.Int32) {
		c := l.connect()
		require.NoError(t, key.Answer(c))
		time.Sleep(10 * proofTimeout)
		assert.True(t, echoes(c))
	})
}

func TestAWrongKeyIsNotServed(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, _ Key, served *atomic.Int32) {
		c := l.connect()
		require.ErrorIs(t, NewKey().Answer(c), ErrWrongKey)
		assert.True(t, hungUp(c))
		assert.Zero(t, served.Load())
	})
}

type stream struct {
	io.Reader
	io.Writer
}

func TestARecordedProofIsWorthNothing(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, key Key, _ *atomic.Int32) {
		var fromListener, fromDialer bytes.Buffer
		c := l.connect()
		require.NoError(t, key.Answer(stream{io.TeeReader(c, &fromListener), io.MultiWriter(c, &fromDialer)}))
		assert.False(t, bytes.Contains(fromListener.Bytes(), key[:]) || bytes.Contains(fromDialer.Bytes(), key[:]), "the key was sent")

		_, err := key.Accept(stream{&fromDialer, io.Discard})
		assert.ErrorIs(t, err, ErrWrongKey)
		assert.ErrorIs(t, key.Answer(stream{&fromListener, io.Discard}), ErrWrongKey)
	})
}

func TestAListenerCannotEchoTheDialersProof(t *testing.T) {
	dialer, listener := net.Pipe()
	defer dialer.Close()
	go func() {
		defer listener.Close()
		answer := make([]byte, 2*size)
		_, _ = listener.Write(make([]byte, size))
		_, _ = io.ReadFull(listener, answer)
		_, _ = listener.Write(answer[size:])
	}()
	assert.ErrorIs(t, NewKey().Answer(dialer), ErrWrongKey)
}

func TestSilenceRunsOut(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, _ Key, served *atomic.Int32) {
		c := l.connect()
		time.Sleep(proofTimeout - time.Millisecond)
		require.False(t, hungUp(c))
		time.Sleep(2 * time.Millisecond)
		assert.True(t, hungUp(c))
		assert.Zero(t, served.Load())
	})
}

func TestSilentStrangersPushOutOnlyEachOther(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, key Key, _ *atomic.Int32) {
		early := l.connect()
		require.NoError(t, key.Answer(early))
		synctest.Wait()

		const extra = 10
		strangers := make([]net.Conn, maxUnproven+extra)
		for i := range strangers {
			if strangers[i] = l.connect(); i == maxUnproven {
				require.False(t, hungUp(strangers[0]), "it may be a peer, one of a burst")
			}
		}
		synctest.Wait()
		for i, c := range strangers {
			assert.Equal(t, i < extra, hungUp(c), "stranger %d", i)
		}

		late := l.connect()
		require.NoError(t, key.Answer(late))
		assert.True(t, echoes(early))
		assert.True(t, echoes(late))
	})
}

func TestABurstOfSlowProofsIsLetIn(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var peers []net.Conn
	for range maxUnproven + 20 { // they wait in the backlog
		c, err := net.DialTimeout("tcp", l.Addr().String(), 10*time.Second)
		require.NoError(t, err)
		defer c.Close()
		_, err = c.Write([]byte{1})
		require.NoError(t, err)
		peers = append(peers, c)
	}
	defer ServeFunc(l, func(c net.Conn) (net.Conn, error) {
		time.Sleep(2 * silentGrace) // as a few hundred TLS handshakes do to each other
		return c, nil
	}, func(c net.Conn) { _, _ = io.CopyN(c, c, 1) }).Close()
	for i, c := range peers {
		_, err := c.Read(make([]byte, 1))
		require.NoError(t, err, "peer %d", i)
	}
}

func TestASilentConnectionIsKeptWhileProofsSucceed(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, key Key, _ *atomic.Int32) {
		var peers []net.Conn
		for range maxUnproven {
			peers = append(peers, l.connect())
		}
		for i := 1; i <= 4; i++ {
			time.Sleep(silentGrace * 2 / 3)
			require.NoError(t, key.Answer(peers[i]))
			synctest.Wait()
			peers = append(peers, l.connect())
		}
		l.connect() // there is no room for this one
		synctest.Wait()
		require.NoError(t, key.Answer(peers[0]))
	})
}

func TestStrangersWhoBeginAProofCannotLockOutAPeer(t *testing.T) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	key, timedOut := NewKey(), new(atomic.Bool)
	defer ServeFunc(l, func(c net.Conn) (net.Conn, error) {
		_, err := key.Accept(c)
		timedOut.CompareAndSwap(false, errors.Is(err, os.ErrDeadlineExceeded))
		return c, err
	}, func(net.Conn) {}).Close()
	for range maxUnproven {
		c, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		_, err = c.Write([]byte{0})
		require.NoError(t, err)
	}
	c, err := key.Dial(t.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	c.Close()
	assert.False(t, timedOut.Load(), "the peer had to wait until a stranger's time was up")
}

func TestAFailedAcceptDoesNotEndTheServer(t *testing.T) {
	echoServer(t, func(t *testing.T, l *pipeListener, key Key, _ *atomic.Int32) {
		l.accepts <- func() (net.Conn, error) { return nil, errors.New("too many open files") }
		l.accepts <- func() (net.Conn, error) { return nil, net.ErrClosed } // as QUIC says of a peer that has hung up
		c := l.connect()
		require.NoError(t, key.Answer(c))
		assert.True(t, echoes(c))
	})
}

func TestCloseEndsConnectionsAndWaitsForServe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, key := newPipeListener(), NewKey()
		var returned atomic.Bool
		s := Serve(l, key, func(c net.Conn) {
			_, _ = io.Copy(io.Discard, c)
			time.Sleep(time.Millisecond)
			returned.Store(true)
		})
		proven, unproven := l.connect(), l.connect()
		require.NoError(t, key.Answer(proven))
		synctest.Wait()

		began := time.Now()
		require.NoError(t, s.Close())
		assert.True(t, returned.Load())
		assert.Less(t, time.Since(began), proofTimeout)
		assert.True(t, hungUp(proven))
		assert.True(t, hungUp(unproven))
	})
}

func TestServeFuncServesWhatTheProofReturns(t *testing.T) {
	type wrapped struct{ net.Conn }
	synctest.Test(t, func(t *testing.T) {
		l, served := newPipeListener(), make(chan net.Conn, 1)
		s := ServeFunc(l, func(c net.Conn) (net.Conn, error) { return wrapped{c}, nil }, func(c net.Conn) { served <- c })
		defer s.Close()
		c := l.connect()
		assert.IsType(t, wrapped{}, <-served)
		assert.True(t, hungUp(c), "it stays open after serve has returned")
	})
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func TestDialGivesUpOnASilentListener(t *testing.T) {
	l := listen(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failed := make(chan error, 1)
	go func() {
		_, err := NewKey().Dial(ctx, "tcp", l.Addr().String())
		failed <- err
	}()
	c, err := l.Accept()
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, c.SetDeadline(time.Now().Add(time.Minute)))
	// Once it has answered the challenge, the dialer is surely waiting for us.
	_, err = c.Write(make([]byte, size))
	require.NoError(t, err)
	_, err = io.ReadFull(c, make([]byte, 2*size))
	require.NoError(t, err)

	cancel()
	_, err = c.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	assert.ErrorIs(t, <-failed, context.Canceled)
}

func TestADialedConnectionOutlivesItsContext(t *testing.T) {
	l, key := listen(t), NewKey()
	defer Serve(l, key, func(c net.Conn) { _, _ = io.Copy(c, c) }).Close()
	ctx, cancel := context.WithCancel(t.Context())
	c, err := key.Dial(ctx, "tcp", l.Addr().String())
	cancel()
	require.NoError(t, err)
	defer c.Close()
	for range 100 {
		require.True(t, echoes(c))
	}
}
