package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/sdk"
)

// rawServer speaks the protocol of docs/plugin-protocol.md with neither sdk.Serve nor go-plugin,
// so it can break the rules that those keep. It runs one command at a time on a shipped transport.
type rawServer struct {
	pluginpb.UnimplementedPluginServer
	fault     faulty.Fault
	memory    []byte
	transport sdk.Transport

	stream   pluginpb.Plugin_SessionServer
	conns    map[uint64]rawConn
	moved    []uint64 // the connections that have read since the last pong
	lastRead uint64
}

type rawConn struct {
	sdk.Conn
	peerSize int
}

func serveRaw(f faulty.Fault) {
	signal.Ignore(syscall.SIGPIPE) // or a line printed to a dead host would end it
	s := &rawServer{fault: f, conns: map[uint64]rawConn{}}
	go func() {
		must(io.Copy(io.Discard, os.Stdin))
		s.exit(1)
	}()
	l := must(net.Listen("unix", filepath.Join(os.Getenv("PLUGIN_UNIX_SOCKET_DIR"), "plugin")))
	server := grpc.NewServer(grpc.MaxRecvMsgSize(pluginpb.MaxCommand))
	pluginpb.RegisterPluginServer(server, s)
	fmt.Printf("1|1|unix|%s|grpc\n", l.Addr())
	check(server.Serve(l))
}

// exit is called when the host has gone or has ended the session.
func (s *rawServer) exit(code int) {
	if s.fault == faulty.OutliveHost {
		hang()
	}
	os.Exit(code)
}

func (s *rawServer) Open(ctx context.Context, req *pluginpb.OpenRequest) (*pluginpb.OpenResponse, error) {
	file := os.NewFile(uintptr(req.Regions[0].Fd), "arena")
	s.memory = must(arena.Map(file, int(req.Regions[0].Size), true)).Data
	s.transport = must(openShipped(ctx, sdk.Env{
		Regions: []sdk.Region{{Kind: sdk.HostMemory, Data: s.memory, File: file}},
		Options: sdk.NewOptions(req.Options), Logger: hclog.NewNullLogger(),
		BindHost: req.BindHost, AdvertiseHost: req.AdvertiseHost,
	}))
	return &pluginpb.OpenResponse{Name: "faulty", Version: "1", Address: s.transport.Address()}, nil
}

func (s *rawServer) Session(stream pluginpb.Plugin_SessionServer) error {
	s.stream = stream
	for {
		command, err := stream.Recv()
		if err != nil {
			s.exit(0)
		}
		switch c := command.Kind.(type) {
		case *pluginpb.Command_Ping:
			s.send(&pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: &pluginpb.Pong{Seq: c.Ping.Seq, Moved: s.moved}}})
			s.moved = nil
		case *pluginpb.Command_Dial:
			conn, err := s.transport.Dial(stream.Context(), c.Dial.Address)
			if err == nil {
				s.conns[c.Dial.Conn] = rawConn{conn, int(c.Dial.Regions[0].Size)}
			}
			s.send(&pluginpb.Report{Kind: &pluginpb.Report_Dialed{Dialed: &pluginpb.Dialed{Conn: c.Dial.Conn, Error: protoError(err)}}})
		case *pluginpb.Command_Hangup:
			if conn, ok := s.conns[c.Hangup.Conn]; ok {
				check(conn.Close())
				delete(s.conns, c.Hangup.Conn)
			}
		case *pluginpb.Command_Read:
			if err := s.answerRead(c.Read); err != nil {
				return err
			}
		}
	}
}

// answerRead returns an error to end the session.
func (s *rawServer) answerRead(r *pluginpb.Read) error {
	p := must(plan.FromProto(r.Plan))
	switch s.fault {
	case faulty.HugeMessage:
		go scribble(s.memory, sdkPlan(p))
		s.done(r.Id, errors.New(strings.Repeat("x", 64<<20)))
		return nil
	case faulty.DropSession:
		go scribble(s.memory, sdkPlan(p))
		return errors.New(faulty.ErrorText)
	case faulty.StaleAnswers:
		// A host that took either answer for this read's would fail it.
		s.done(s.lastRead, errors.New("a second answer"))
		s.done(r.Id+1<<40, errors.New("an answer to no read"))
		s.lastRead = r.Id
	}
	err := s.read(r.Conn, p)
	s.done(r.Id, err)
	if s.fault == faulty.AnswerTwice {
		s.done(r.Id, err)
	}
	return nil
}

func (s *rawServer) read(id uint64, p plan.Plan) error {
	conn, ok := s.conns[id]
	if src, dst := p.Reach(); !ok || src > conn.peerSize || dst > len(s.memory) || p.SrcRegion+p.DstRegion > 0 {
		if s.fault == faulty.AcceptBadPlans {
			return nil
		}
		return fmt.Errorf("the plan does not fit connection %d", id)
	}
	if s.fault != faulty.NoProgress {
		s.moved = append(s.moved, id)
	}
	return conn.Read(s.stream.Context(), sdkPlan(p))
}

func (s *rawServer) done(id uint64, err error) {
	s.send(&pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: id, Error: protoError(err)}}})
}

func (s *rawServer) send(r *pluginpb.Report) {
	_ = s.stream.Send(r) // a broken stream ends Session
}

func sdkPlan(p plan.Plan) sdk.Plan {
	return sdk.NewPlan(slices.Collect(plan.Segments[sdk.Segment](p))...)
}

func protoError(err error) *pluginpb.Error {
	if err == nil {
		return nil
	}
	return &pluginpb.Error{Message: err.Error()}
}
