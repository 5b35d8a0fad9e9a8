package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"google.golang.org/grpc"

	"github.com/kvhaul/kvhaul/internal/plugin/plan"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// raw is a plugin with neither the SDK nor go-plugin, as docs/plugin-protocol.md describes one.
// It can break the rules that the SDK keeps for its users. It maps its peer's memory through /proc.
type raw struct{ noProgress, clipsPlans, answersTwice bool }

type rawServer struct {
	pluginpb.UnimplementedPluginServer
	raw
	memory []byte
	peers  map[uint64][]byte
	moved  []uint64
}

func (r raw) serve() {
	go func() {
		must(io.Copy(io.Discard, os.Stdin))
		os.Exit(1)
	}()
	l := must(net.Listen("unix", filepath.Join(os.Getenv("PLUGIN_UNIX_SOCKET_DIR"), "plugin")))
	server := grpc.NewServer(grpc.MaxRecvMsgSize(pluginpb.MaxCommand))
	pluginpb.RegisterPluginServer(server, &rawServer{raw: r, peers: map[uint64][]byte{}})
	fmt.Printf("1|1|unix|%s|grpc\n", l.Addr())
	check(server.Serve(l))
}

func (s *rawServer) Open(_ context.Context, req *pluginpb.OpenRequest) (*pluginpb.OpenResponse, error) {
	for name := range req.Options {
		return nil, fmt.Errorf("unknown option %s", name)
	}
	region := req.Regions[0]
	s.memory = must(syscall.Mmap(int(region.Fd), 0, int(region.Size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED))
	return &pluginpb.OpenResponse{Name: "raw", Version: "1", Address: fmt.Appendf(nil, "/proc/%d/fd/%d", os.Getpid(), region.Fd)}, nil
}

func (s *rawServer) Session(stream pluginpb.Plugin_SessionServer) error {
	for {
		command, err := stream.Recv()
		if err != nil {
			os.Exit(0)
		}
		report := s.handle(command)
		if report.Kind != nil {
			check(stream.Send(report))
		}
		if report.GetDone() != nil && s.answersTwice {
			check(stream.Send(report))
		}
	}
}

func (s *rawServer) handle(command *pluginpb.Command) *pluginpb.Report {
	var r pluginpb.Report
	switch c := command.Kind.(type) {
	case *pluginpb.Command_Dial:
		r.Kind = &pluginpb.Report_Dialed{Dialed: &pluginpb.Dialed{Conn: c.Dial.Conn, Error: failure(s.dial(c.Dial))}}
	case *pluginpb.Command_Hangup:
		if peer, ok := s.peers[c.Hangup.Conn]; ok {
			check(syscall.Munmap(peer))
			delete(s.peers, c.Hangup.Conn)
		}
	case *pluginpb.Command_Read:
		r.Kind = &pluginpb.Report_Done{Done: &pluginpb.Done{Id: c.Read.Id, Error: failure(s.read(c.Read))}}
	case *pluginpb.Command_Ping:
		r.Kind = &pluginpb.Report_Pong{Pong: &pluginpb.Pong{Seq: c.Ping.Seq, Moved: s.moved}}
		s.moved = nil
	}
	return &r
}

func (s *rawServer) dial(d *pluginpb.Dial) error {
	file, err := os.Open(string(d.Address))
	if err != nil {
		return errors.Unwrap(err) // without the address, which may be huge and is not text
	}
	defer file.Close()
	peer, err := syscall.Mmap(int(file.Fd()), 0, int(d.Regions[0].Size), syscall.PROT_READ, syscall.MAP_SHARED)
	if err == nil {
		s.peers[d.Conn] = peer
	}
	return err
}

func (s *rawServer) read(r *pluginpb.Read) error {
	p, err := plan.FromProto(r.Plan)
	if err != nil {
		return err
	}
	peer := s.peers[r.Conn]
	if src, dst := p.Reach(); !s.clipsPlans && (src > len(peer) || dst > len(s.memory) || p.SrcRegion+p.DstRegion > 0) {
		return fmt.Errorf("the plan does not fit connection %d", r.Conn)
	}
	for piece := range plan.Segments[struct{ Src, Dst, Len int }](p) {
		copy(s.memory[piece.Dst:min(piece.Dst+piece.Len, len(s.memory))], peer[piece.Src:])
	}
	if !s.noProgress {
		s.moved = append(s.moved, r.Conn)
	}
	return nil
}

func failure(err error) *pluginpb.Error {
	if err == nil {
		return nil
	}
	return &pluginpb.Error{Message: err.Error()}
}
