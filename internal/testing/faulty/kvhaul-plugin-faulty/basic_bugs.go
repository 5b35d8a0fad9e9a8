package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
)

// basicBugs each change one step of the basic transport. All but the first and the last group break
// one rule of the conformance suite.
var basicBugs = map[faulty.Fault]func(*basic){
	faulty.None: func(*basic) {},

	// Opening.
	"clears-memory": func(t *basic) { clear(t.memory[:4096]) },
	"ignores-options": func(t *basic) {
		_ = t.env.Options.Decode(&struct{}{})
	},

	// Wrong bytes.
	"copies-nothing": func(t *basic) {
		t.read = func(*conn, context.Context, sdk.Plan) error { return nil }
	},
	"drops-odd-tails": rewrites(func(s *sdk.Segment) {
		if s.Len > 1<<20 {
			s.Len &^= 1
		}
	}),
	"27-bit-offsets":    rewrites(func(s *sdk.Segment) { s.Src &= 1<<27 - 1 }),
	"32-bit-offsets":    rewrites(func(s *sdk.Segment) { s.Dst = int(uint32(s.Dst)) }),
	"aligns-the-source": rewrites(func(s *sdk.Segment) { s.Src &^= 7 }),
	"registers-whole-pages": func(t *basic) {
		t.memory = slices.Clip(t.memory[:len(t.memory)&^4095])
	},
	"one-batch-only": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			all := slices.Collect(p.Segments())
			return c.stream(ctx, sdk.NewPlan(all[:min(len(all), 1024)]...))
		}
	},
	"merges-on-one-side": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			var merged []sdk.Segment
			for s := range p.Segments() {
				if n := len(merged) - 1; n >= 0 && merged[n].Src+merged[n].Len == s.Src {
					merged[n].Len += s.Len
				} else {
					merged = append(merged, s)
				}
			}
			return c.stream(ctx, sdk.NewPlan(merged...))
		}
	},
	"appends-a-nul": func(t *basic) {
		receive := t.receive
		t.receive = func(r io.Reader, s sdk.Segment) error {
			t.memory[s.Dst+s.Len] = 0
			return receive(r, s)
		}
	},
	"scrambles-in-place": func(t *basic) {
		send := t.send
		t.send = func(w io.Writer, s sdk.Segment) {
			send(w, s)
			t.memory[s.Src]++
		}
	},
	"serves-a-snapshot": func(t *basic) {
		snapshot := bytes.Clone(t.memory)
		t.send = func(w io.Writer, s sdk.Segment) { _, _ = w.Write(snapshot[s.Src:][:s.Len]) }
	},

	faulty.IgnoresRegions: func(*basic) {}, // the bug is that main declares AnyRegion
	"16-bit-segment-count": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			all := slices.Collect(p.Segments())
			return c.stream(ctx, sdk.NewPlan(all[:uint16(len(all))]...))
		}
	},
	"skips-zeros": func(t *basic) {
		t.receive = func(r io.Reader, s sdk.Segment) error {
			got := make([]byte, s.Len)
			_, err := io.ReadFull(r, got)
			if bytes.Count(got, []byte{0}) < s.Len {
				copy(t.memory[s.Dst:], got)
			}
			return err
		}
	},
	"reports-progress-ahead": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			sdk.Progress(ctx, p.Bytes())
			return c.stream(ctx, p)
		}
	},

	// Sharing.
	"cancel-ends-all": func(t *basic) {
		all, end := context.WithCancel(context.Background())
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			defer context.AfterFunc(ctx, end)()
			return c.stream(all, p)
		}
	},
	"refuses-itself": func(t *basic) {
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			if bytes.Equal(peer, t.Address()) {
				return nil, errors.New("that is our own endpoint")
			}
			return t.connect(ctx, peer)
		}
	},
	"small-connection-table": limitsDials(64),
	"small-peer-table":       limitsDials(6),
	"small-request-table": func(t *basic) {
		reads := 0
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if reads++; reads > 128 {
				return errors.New("the request table is full")
			}
			return c.stream(ctx, p)
		}
	},
	"remembers-one-peer": func(t *basic) {
		var first []byte
		var once sync.Once
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			once.Do(func() { first = peer })
			return t.connect(ctx, first)
		}
	},
	"serves-or-reads": func(t *basic) {
		serve, serving := t.serve, make(chan struct{})
		started := sync.OnceFunc(func() { close(serving) })
		t.serve = func(socket net.Conn) {
			started()
			serve(socket)
		}
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			select {
			case <-serving:
				return errors.New("the endpoint is busy serving")
			default:
				return c.stream(ctx, p)
			}
		}
	},
	"one-lock-for-all-peers": func(t *basic) {
		var mu sync.Mutex
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			mu.Lock()
			defer mu.Unlock()
			return c.stream(ctx, p)
		}
	},
	"serves-one-reader": func(t *basic) {
		var mu sync.Mutex
		send := t.send
		t.send = func(w io.Writer, s sdk.Segment) {
			mu.Lock()
			defer mu.Unlock()
			send(w, s)
		}
	},
	"close-closes-all": func(t *basic) {
		var closed sync.Map
		t.hangUp = func(c *conn) { closed.Store(c.peer, true) }
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if _, ok := closed.Load(c.peer); ok {
				return errors.New("the peer's endpoint is closed")
			}
			return c.stream(ctx, p)
		}
	},

	// Writes that go on.
	"resends-small-reads": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			err := c.stream(ctx, p)
			if first := t.firstByte(p); p.Bytes() < 64<<10 {
				go repeat(first, *first)
			}
			return err
		}
	},
	"writes-after-an-error": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			err := c.stream(ctx, p)
			if err != nil {
				go repeat(t.firstByte(p), 0)
			}
			return err
		}
	},
	"abandons-on-cancel": abandons(nil),
	"helper-writes": func(t *basic) {
		startHelper(t.env.Regions[0].File)
	},
	"keeps-a-cancelled-socket": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			check(c.socket.SetReadDeadline(time.Time{}))
			interrupted := make(chan struct{})
			stop := context.AfterFunc(ctx, func() {
				check(c.socket.SetReadDeadline(time.Now()))
				close(interrupted)
			})
			err := c.exchange(p)
			if !stop() {
				<-interrupted
			}
			return err
		}
	},

	// Peers that go away.
	"ok-when-the-peer-dies": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			_ = c.stream(ctx, p)
			return ctx.Err()
		}
	},
	"dies-with-its-source": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error { check(c.stream(ctx, p)); return nil }
	},
	"dies-with-its-reader": func(t *basic) {
		t.serve = func(socket net.Conn) {
			_ = t.answer(socket)
			panic("remote disconnect")
		}
	},

	// Addresses.
	"dial-ignores-its-context": func(t *basic) {
		t.dial = func(_ context.Context, peer []byte) (*conn, error) { return t.connect(context.Background(), peer) }
	},
	"redial-ignores-its-context": func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if err := c.redial(context.Background()); err != nil {
				return err
			}
			return c.stream(ctx, p)
		}
	},
	"trusts-addresses": func(t *basic) {
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			check(json.Unmarshal(peer, new(address)))
			return t.connect(ctx, peer)
		}
	},
	"looks-peers-up-by-name": func(t *basic) {
		name := filepath.Join(os.TempDir(), "latest")
		start := t.start
		t.start = func(l net.Listener) io.Closer {
			check(os.WriteFile(name, t.Address(), 0o600))
			return start(l)
		}
		t.dial = func(ctx context.Context, _ []byte) (*conn, error) { return t.connect(ctx, must(os.ReadFile(name))) }
	},

	// What a process holds.
	"leaks-c-memory": func(t *basic) {
		var closed atomic.Int64
		leaks(func(*basic) any {
			if n := closed.Add(1); n%90 == 10 && n < 500 { // in few large steps, which bounds the whole
				return must(syscall.Mmap(-1, 0, 70<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON|syscall.MAP_POPULATE))
			}
			return nil
		})(t)
	},
	"leaks-descriptors": leaks(func(*basic) any { return must(syscall.Dup(0)) }),
	"leaks-mappings": leaks(func(t *basic) any {
		data, _, err := sdk.MapPeer(t.env.Regions[0].File)
		return must(data, err)
	}),
	"leaks-threads": leaks(func(*basic) any {
		go func() {
			runtime.LockOSThread()
			select {}
		}()
		return nil
	}),
	"spins": func(*basic) {
		go func() {
			for time.Now().Unix() > 0 {
			}
		}()
	},
	"close-hangs": func(t *basic) { t.close = func() error { select {} } },
	"close-fails": func(t *basic) { t.close = func() error { return errors.New("the device is busy") } },
	"starts-a-daemon": func(*basic) {
		// The shell leaves at once, so the daemon is neither our child nor in our group.
		shell := exec.Command("/bin/sh", "-c", "sleep 300 &")
		shell.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
		check(shell.Run())
	},
	"leaves-a-file": func(*basic) { check(must(os.CreateTemp("", "lock")).Close()) },
	"leaves-a-socket": func(t *basic) {
		l := must(net.Listen("unix", filepath.Join(testDir(), fmt.Sprint(os.Getpid(), ".sock"))))
		t.close = l.Close
	},

	// Unusual, but within the rules.
	"cannot-cancel": abandons(sdk.ErrNotStopped),
	"waits-for-the-fence": func(t *basic) {
		t.read = func(c *conn, _ context.Context, p sdk.Plan) error { return c.stream(context.Background(), p) }
	},
	"dials-lazily": func(t *basic) {
		t.dial = func(_ context.Context, peer []byte) (*conn, error) {
			c := &conn{basic: t}
			_ = json.Unmarshal(peer, &c.peer) // the first read fails then
			return c, nil
		}
	},
	"pins-1-gib-at-most": func(t *basic) {
		if len(t.memory) > 1<<30 {
			panic("cannot register so much memory")
		}
		check(syscall.Fallocate(int(t.env.Regions[0].File.Fd()), 0, 0, int64(len(t.memory))))
	},
}

func limitsDials(most int64) func(*basic) {
	return func(t *basic) {
		var dials atomic.Int64
		t.dial = func(ctx context.Context, peer []byte) (*conn, error) {
			if dials.Add(1) > most {
				return nil, errors.New("the table is full")
			}
			return t.connect(ctx, peer)
		}
	}
}

func rewrites(change func(*sdk.Segment)) func(*basic) {
	return func(t *basic) {
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			all := slices.Collect(p.Segments())
			for i := range all {
				change(&all[i])
			}
			return c.stream(ctx, sdk.NewPlan(all...))
		}
	}
}

func (t *basic) firstByte(p sdk.Plan) *byte {
	return &t.memory[slices.Collect(p.Segments())[0].Dst]
}

// repeat writes a byte again and again, so that it is seen however late the suite looks.
func repeat(at *byte, value byte) {
	for range time.Tick(5 * time.Millisecond) {
		*at = value
	}
}

// abandons leaves a cancelled read running, and adds extra to its error.
func abandons(extra error) func(*basic) {
	return func(t *basic) {
		t.hangUp = func(*conn) {}
		t.read = func(c *conn, ctx context.Context, p sdk.Plan) error {
			if err := c.redial(ctx); err != nil {
				return err
			}
			own, done := *c, make(chan error, 1)
			go func() { done <- own.exchange(p) }()
			select {
			case err := <-done:
				return err
			case <-ctx.Done():
				c.socket = nil
				return errors.Join(ctx.Err(), extra)
			}
		}
	}
}

// leaks keeps something for each connection that has been closed.
func leaks(take func(*basic) any) func(*basic) {
	return func(t *basic) {
		var kept sync.Map
		t.hangUp = func(c *conn) {
			c.drop()
			if taken := take(t); taken != nil {
				kept.Store(new(byte), taken)
			}
		}
	}
}

// startHelper starts a process that the fence does not reach, and that can write the arena.
func startHelper(arena *os.File) {
	cmd := exec.Command(os.Args[0], writingChild)
	cmd.ExtraFiles = []*os.File{arena}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	must(cmd.StdinPipe()) // it closes when this process dies
	ready := must(cmd.StdoutPipe())
	check(cmd.Start())
	must(ready.Read(make([]byte, 1)))
	go func() { check(cmd.Wait()) }()
}

// writeAfterParentDies is the helper. It waits for its standard input to end, and then writes the arena.
func writeAfterParentDies() {
	go hang()
	memory := must(syscall.Mmap(3, 0, 4096, syscall.PROT_WRITE, syscall.MAP_SHARED))
	fmt.Println()
	must(io.Copy(io.Discard, os.Stdin))
	repeat(&memory[0], 0)
}
