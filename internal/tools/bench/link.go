package bench

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	loopback    = "127.0.0.1"
	dialTimeout = 10 * time.Second
)

// A link is the consumer's RPC connection to the producer.
type link struct {
	client *rpc.Client
	ip     string // ours, as the producer reaches it
	child  *exec.Cmd
}

func (l *link) call(ctx context.Context, method string, args, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { l.client.Close() })
	defer stop()
	if err := l.client.Call(service+"."+method, args, reply); err != nil {
		return fmt.Errorf("the producer: %w", errors.Join(ctx.Err(), err))
	}
	return nil
}

func (l *link) close(ctx context.Context) (err error) {
	if ctx.Err() == nil {
		err = l.call(ctx, "Close", 0, nil)
	}
	l.client.Close()
	if l.child != nil {
		kill := time.AfterFunc(dialTimeout, func() { _ = l.child.Process.Kill() })
		defer kill.Stop()
		err = errors.Join(err, l.child.Wait())
	}
	return err
}

// startChild runs the producer on this machine, with a socket as its standard input.
func startChild(o Options) (*link, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "producer"), os.NewFile(uintptr(fds[1]), "consumer")
	defer ours.Close()
	defer theirs.Close()
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	child := exec.Command(o.Command[0], o.Command[1:]...)
	child.Stdin, child.Stderr = theirs, o.Log
	// In a group of its own it misses the terminal's Ctrl-C, and ends when we hang up.
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := child.Start(); err != nil {
		conn.Close()
		return nil, fmt.Errorf("starting the producer: %w", err)
	}
	return &link{client: rpc.NewClient(conn), ip: loopback, child: child}, nil
}

// ServeParent runs the producer for the Run that started this process.
func ServeParent(ctx context.Context, local Local) error {
	conn, err := net.FileConn(os.Stdin)
	if err != nil {
		return fmt.Errorf("this half is started by kvhaul bench itself: %w", err)
	}
	return runProducer(ctx, conn, loopback, local)
}

// key authenticates the two sides to each other. With no secret it is public, so Resolve then
// allows only loopback.
func (l Local) key() gate.Key { return sha256.Sum256([]byte("kvhaul bench\x00" + l.Secret)) }

// Resolve returns the producer's address, or an error if using it needs a secret that is not set.
func (l Local) Resolve(address string) (*net.TCPAddr, error) {
	a, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, err
	}
	if l.Secret == "" && !a.IP.IsLoopback() {
		return nil, fmt.Errorf("%s is not a loopback address, so both halves need one secret: set KVHAUL_SECRET or give --secret-file", address)
	}
	return a, nil
}

func dialProducer(ctx context.Context, o Options) (*link, error) {
	address, err := o.Resolve(o.Connect)
	if err != nil {
		return nil, err
	}
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address.String())
	if err != nil {
		return nil, fmt.Errorf("%w: is `kvhaul bench --serve` running there?", err)
	}
	err = errors.Join(conn.SetDeadline(time.Now().Add(dialTimeout)), o.key().Answer(conn), conn.SetDeadline(time.Time{}))
	if err != nil {
		conn.Close()
		return nil, fmt.Errorf("%s is not a `kvhaul bench --serve` with the same secret: %w", o.Connect, err)
	}
	return &link{client: rpc.NewClient(conn), ip: localIP(conn)}, nil
}

// Serve runs the producer for consumers that connect to l, one at a time, until ctx ends.
func Serve(ctx context.Context, l net.Listener, local Local) error {
	var turn sync.Mutex
	server := gate.Serve(l, local.key(), func(conn net.Conn) {
		turn.Lock()
		defer turn.Unlock()
		if err := runProducer(ctx, conn, localIP(conn), local); err != nil {
			fmt.Fprintf(local.Log, "serving %s: %v\n", conn.RemoteAddr(), err)
		}
	})
	<-ctx.Done()
	return server.Close()
}

func localIP(conn net.Conn) string {
	return conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap().String()
}
