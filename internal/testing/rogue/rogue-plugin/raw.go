package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/protobuf/proto"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/testing/rogue"
	"github.com/kvhaul/kvhaul/sdk"
)

// rawServer speaks the plugin protocol itself, and only as much of it as its modes need.
// Its peers' arenas must be no larger than its own.
type rawServer struct {
	pluginpb.UnimplementedPluginServer
	mode      rogue.Mode
	regions   []sdk.Region
	transport sdk.Transport

	stream pluginpb.Plugin_SessionServer
}

func serveRaw(m rogue.Mode) {
	signal.Ignore(syscall.SIGPIPE) // or a line printed to a dead host would end it
	serve(pluginpb.Set(&rawServer{mode: m}))
}

func (s *rawServer) Open(ctx context.Context, req *pluginpb.OpenRequest) (*pluginpb.OpenResponse, error) {
	file := os.NewFile(uintptr(req.Regions[0].Fd), "arena")
	mapping, err := arena.Map(file, int(req.Regions[0].Size), true)
	must(err)
	s.regions = []sdk.Region{{Kind: sdk.HostMemory, Data: mapping.Data, File: file}}
	s.transport, err = openReal(ctx, sdk.Env{
		Regions: s.regions, Options: sdk.NewOptions(req.Options), Logger: hclog.NewNullLogger(),
		BindHost: req.BindHost, AdvertiseHost: req.AdvertiseHost,
	})
	must(err)
	return &pluginpb.OpenResponse{Name: "rogue", Version: "1", Address: s.transport.Address()}, nil
}

func (s *rawServer) Session(stream pluginpb.Plugin_SessionServer) error {
	s.stream = stream
	conns := map[uint64]sdk.Conn{}
	var lastRead uint64
	for {
		command, err := stream.Recv()
		if err != nil && s.mode == rogue.Cling {
			hang()
		} else if err != nil {
			os.Exit(0)
		}
		switch c := command.Kind.(type) {
		case *pluginpb.Command_Ping:
			s.send(&pluginpb.Report{Kind: &pluginpb.Report_Pong{Pong: &pluginpb.Pong{Seq: c.Ping.Seq}}})
		case *pluginpb.Command_Dial:
			conns[c.Dial.Conn], err = s.transport.Dial(stream.Context(), c.Dial.Address)
			must(err)
			s.send(&pluginpb.Report{Kind: &pluginpb.Report_Dialed{Dialed: &pluginpb.Dialed{Conn: c.Dial.Conn}}})
		case *pluginpb.Command_Read:
			if err := s.read(conns[c.Read.Conn], c.Read, lastRead); err != nil {
				return err
			}
			lastRead = c.Read.Id
		}
	}
}

func (s *rawServer) read(conn sdk.Conn, read *pluginpb.Read, lastRead uint64) error {
	encoded, err := proto.Marshal(read.Plan)
	must(err)
	plan, err := sdk.DecodePlan(encoded, s.regions)
	must(err)

	switch s.mode {
	case rogue.HugeMessage:
		go scribble(s.regions[0].Data, plan)
		s.done(read.Id, &pluginpb.Error{Message: strings.Repeat("x", 64<<20)})
	case rogue.DropSession:
		go scribble(s.regions[0].Data, plan)
		return errors.New(rogue.Complaint)
	default:
		// A host that took either answer for this read's would fail it.
		s.done(lastRead, &pluginpb.Error{Message: "a second answer"})
		s.done(read.Id+1<<40, &pluginpb.Error{Message: "an answer to no read"})
		must(conn.Read(s.stream.Context(), plan))
		s.done(read.Id, nil)
	}
	return nil
}

func (s *rawServer) done(id uint64, err *pluginpb.Error) {
	s.send(&pluginpb.Report{Kind: &pluginpb.Report_Done{Done: &pluginpb.Done{Id: id, Error: err}}})
}

func (s *rawServer) send(r *pluginpb.Report) {
	_ = s.stream.Send(r) // a broken stream ends Session
}
