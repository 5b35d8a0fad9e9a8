package nixl_test

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/arena"
	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
)

// This file is NIXL used directly, as an engine that links it would: prepared
// lists, busy polling, and no other process between the reader and its source.
// UCX is configured by its environment, so each side is a child of the test.

const directVariable = "KVHAUL_TEST_DIRECT_NIXL"

// A directSetup is the first message to a side.
type directSetup struct {
	Name         string
	Arena, Piece int
	Spin         bool         // whether the progress thread never sleeps
	Source       *directHello // nil for the source itself
}

// A directHello is the answer to it.
type directHello struct {
	Metadata []byte
	Arena    capi.Span
}

// A directRead asks the reader for pieces, in requests of Batch with Depth in
// flight. The answer is the time that they took.
type directRead struct {
	To, From     []int32
	Batch, Depth int
	Verify       bool
}

// direct is the test's end of a source and its reader.
type direct struct {
	in  *json.Encoder
	out *json.Decoder
}

func startDirect(b *testing.B, setup directSetup, env map[string]string) direct {
	start := func(setup directSetup) (d direct, hello *directHello) {
		cmd := exec.Command(os.Args[0])
		cmd.Env = append(os.Environ(), directVariable+"=1",
			"UCX_NET_DEVICES=lo", "UCX_LOG_FILE=stderr", "UCX_ERROR_SIGNALS=", "UCX_DEBUG_SIGNO=0")
		for name, value := range env {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
		cmd.Stderr = os.Stderr
		in, err := cmd.StdinPipe()
		require.NoError(b, err)
		out, err := cmd.StdoutPipe()
		require.NoError(b, err)
		require.NoError(b, cmd.Start())
		b.Cleanup(func() {
			require.NoError(b, in.Close())
			require.NoError(b, cmd.Wait())
		})
		d = direct{json.NewEncoder(in), json.NewDecoder(out)}
		require.NoError(b, d.in.Encode(setup))
		require.NoError(b, d.out.Decode(&hello))
		return d, hello
	}
	setup.Name = "source"
	_, setup.Source = start(setup)
	setup.Name = "reader"
	reader, _ := start(setup)
	return reader
}

func (d direct) read(b *testing.B, r directRead) (took time.Duration) {
	require.NoError(b, d.in.Encode(r))
	require.NoError(b, d.out.Decode(&took))
	return took
}

// runDirect is a side's main. It returns when its standard input ends.
func runDirect() error {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	var s directSide
	if err := in.Decode(&s.directSetup); err != nil {
		return err
	}
	hello, err := s.open()
	if err != nil {
		return err
	}
	for answer := any(hello); ; {
		if err := out.Encode(answer); err != nil {
			return err
		}
		var r directRead
		if err := in.Decode(&r); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if answer, err = s.timeRead(r); err != nil {
			return err
		}
	}
}

type directSide struct {
	directSetup
	data          []byte
	agent         *capi.Agent
	local, remote *capi.List
}

func (s *directSide) open() (hello directHello, err error) {
	lib, err := nixl.LoadLibrary("")
	if err != nil {
		return hello, err
	}
	memory, err := arena.New(s.Arena)
	if err != nil {
		return hello, err
	}
	s.data, hello.Arena = memory.Data, capi.SpanOf(memory.Data)
	idle := 100 * time.Millisecond
	if s.Spin {
		idle = 0
	}
	if s.agent, err = lib.NewAgent(s.Name, idle); err != nil {
		return hello, err
	}
	if err := errors.Join(s.agent.StartBackend("UCX", nil), s.agent.Register(hello.Arena)); err != nil {
		return hello, err
	}
	if s.Source == nil {
		for at := 0; at < len(s.data); at += 8 {
			binary.LittleEndian.PutUint64(s.data[at:], ^uint64(at))
		}
		hello.Metadata, err = s.agent.Metadata()
		return hello, err
	}
	source, err := s.agent.AddPeer(s.Source.Metadata)
	if err != nil {
		return hello, err
	}
	if s.local, err = s.prepare(capi.Local, hello.Arena); err != nil {
		return hello, err
	}
	s.remote, err = s.prepare(source, s.Source.Arena)
	return hello, err
}

func (s *directSide) prepare(agent string, whole capi.Span) (*capi.List, error) {
	return s.agent.Prepare(agent, func(yield func(capi.Span) bool) {
		piece := uint64(s.Piece)
		for at := uint64(0); at < whole.Len && yield(capi.Span{Addr: whole.Addr + at, Len: piece}); {
			at += piece
		}
	})
}

func (s *directSide) timeRead(r directRead) (time.Duration, error) {
	if r.Verify {
		clear(s.data)
	}
	start := time.Now()
	if err := s.read(r); err != nil {
		return 0, err
	}
	took := time.Since(start)
	for i := 0; r.Verify && i < len(r.To); i++ {
		to, from := int(r.To[i])*s.Piece, int(r.From[i])*s.Piece
		for at := 0; at < s.Piece; at += 8 {
			if binary.LittleEndian.Uint64(s.data[to+at:]) != ^uint64(from+at) {
				return 0, fmt.Errorf("piece %d is wrong at byte %d", i, at)
			}
		}
	}
	return took, nil
}

func (s *directSide) read(r directRead) error {
	var flying []*capi.Transfer
	for next := 0; next < len(r.To) || len(flying) > 0; {
		if next < len(r.To) && len(flying) < r.Depth {
			end := min(next+r.Batch, len(r.To))
			transfer, err := s.agent.NewPreparedRead(s.local, r.To[next:end], s.remote, r.From[next:end])
			if err != nil {
				return err
			}
			if _, err := transfer.Post(); err != nil {
				return err
			}
			flying, next = append(flying, transfer), end
		} else if done, err := flying[0].Poll(); err != nil {
			return err
		} else if done {
			flying[0].Release()
			flying = flying[1:]
		}
	}
	return nil
}
