package nixl_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/plugins/nixl"
	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
)

// This file is NIXL used directly, as an engine that links it would: prepared
// lists, busy polling, and no other process between the reader and its source.
// UCX is configured by its environment, so each side is a child of the test.

// A directSetup is the first message to a side.
type directSetup struct {
	Name         string
	Arena, Piece int
	Spin         bool         // the source keeps a core busy, where otherwise it has the plugin's progress thread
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
	GiveUp       time.Duration // if set, nothing more is posted after this long
}

// direct is the test's end of a reader that has a source.
type direct struct{ child }

func startDirect(b *testing.B, setup directSetup, ucx map[string]string) direct {
	env := map[string]string{"UCX_NET_DEVICES": "lo", "UCX_LOG_FILE": "stderr", "UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0"}
	maps.Copy(env, ucx)
	var source directHello
	setup.Name = "source"
	startChild(b, env).ask(b, setup, &source)
	setup.Name, setup.Source = "reader", &source
	reader := startChild(b, env)
	reader.ask(b, setup, new(directHello))
	return direct{reader}
}

func (d direct) read(b *testing.B, r directRead) (took time.Duration) {
	d.ask(b, r, &took)
	return took
}

type directSide struct {
	directSetup
	data          []byte
	agent         *capi.Agent
	local, remote *capi.List
}

func (s *directSide) open(setup directSetup) (any, error) {
	s.directSetup = setup
	var hello directHello
	lib, err := nixl.LoadLibrary("")
	if err != nil {
		return nil, err
	}
	memory, err := arena.New(s.Arena)
	if err != nil {
		return nil, err
	}
	s.data, hello.Arena = memory.Data, capi.SpanOf(memory.Data)
	switch {
	case s.Source != nil:
		s.agent, err = lib.NewBareAgent(s.Name)
	case s.Spin:
		s.agent, err = lib.NewAgent(s.Name, 0)
	default:
		s.agent, err = lib.NewAgent(s.Name, 100*time.Millisecond)
	}
	if err != nil {
		return nil, err
	}
	if err := errors.Join(s.agent.StartBackend("UCX", nil), s.agent.Register(hello.Arena)); err != nil {
		return nil, err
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
		return nil, err
	}
	if s.local, err = s.prepare(capi.Local, hello.Arena); err != nil {
		return nil, err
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

func (s *directSide) handle(r directRead) (any, error) {
	if r.Verify {
		clear(s.data)
	}
	start := time.Now()
	if err := s.read(r); err != nil {
		return nil, err
	}
	took := time.Since(start)
	for i := 0; r.Verify && i < len(r.To); i++ {
		to, from := int(r.To[i])*s.Piece, int(r.From[i])*s.Piece
		for at := 0; at < s.Piece; at += 8 {
			if binary.LittleEndian.Uint64(s.data[to+at:]) != ^uint64(from+at) {
				return nil, fmt.Errorf("piece %d is wrong at byte %d", i, at)
			}
		}
	}
	return took, nil
}

func (s *directSide) read(r directRead) error {
	var flying []*capi.Transfer
	for next, start := 0, time.Now(); next < len(r.To) || len(flying) > 0; {
		if r.GiveUp > 0 && time.Since(start) > r.GiveUp {
			next = len(r.To)
		}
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
