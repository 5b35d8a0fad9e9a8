package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"

	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
	"github.com/kvhaul/kvhaul/internal/testing/rogue"
)

// misstart does what the mode asks for before the handshake. It returns if the start is to go on.
func misstart(m rogue.Mode) {
	given := os.Getenv(plugin.EnvUnixSocketDir)
	switch m {
	case rogue.ExitAtStart:
		fmt.Fprintln(os.Stderr, rogue.Complaint)
		os.Exit(0)
	case rogue.Silent:
		fmt.Fprintln(os.Stderr, rogue.Complaint)
		hang()
	case rogue.WrongVersion:
		handshake("1|99|unix|%s|grpc|", given)
	case rogue.Certificate:
		handshake("1|1|unix|%s|grpc|"+strings.Repeat("MIIB", 100), given)
	case rogue.StraySocket:
		handshake("1|1|unix|%s|grpc|", filepath.Dir(os.Getenv(rogue.ModeFileVariable)))
	case rogue.NetRPC:
		handshake("1|1|unix|%s|netrpc|", given)
	case rogue.HangAfterHandshake:
		handshake("1|1|unix|%s|grpc|", given)
	case rogue.OtherService:
		serve(plugin.PluginSet{"other": otherService{}})

	case rogue.Banner:
		fmt.Print("libwidget 4.2 | all rights reserved\n\x1b[2Jloading... ")
	case rogue.OddJSON:
		for _, line := range []string{
			`{"@timestamp":1}`, `{"@message":7}`, `{"@level":[],"@message":"odd level"}`,
			`{"@message":"odd field","a":{"b":null}}`, `{`, `null`, "\xff\xfe",
		} {
			fmt.Fprintln(os.Stderr, line)
		}
	case rogue.Flood:
		go flood(os.Stdout, "line %d of the flood\n")
		go flood(os.Stderr, `{"@level":"error","@message":"line %d of the flood"}`+"\n")
	case rogue.EndlessLine:
		go flood(os.Stderr, strings.Repeat("x", 4000)+"%d")
	case rogue.LeaveChild, rogue.EscapedChild:
		// The child also inherits the arena's descriptor, which is not yet closed on exec.
		child := exec.Command(os.Args[0], "child")
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Setpgid: m == rogue.EscapedChild}
		must(child.Start())
	}
}

// handshake listens on a socket in dir, prints a line that names it, and does no more.
func handshake(format, dir string) {
	socket := filepath.Join(dir, "s")
	listener, err := net.Listen("unix", socket)
	must(err)
	defer listener.Close()
	fmt.Printf(format+"\n", socket)
	hang()
}

func flood(out *os.File, format string) {
	for i := 0; ; i++ {
		fmt.Fprintf(out, format, i)
	}
}

// serve is go-plugin with no SDK around it.
func serve(set plugin.PluginSet) {
	plugin.Serve(&plugin.ServeConfig{HandshakeConfig: pluginpb.Handshake, Plugins: set, GRPCServer: plugin.DefaultGRPCServer})
	os.Exit(3)
}

type otherService struct{ plugin.NetRPCUnsupportedPlugin }

func (otherService) GRPCServer(*plugin.GRPCBroker, *grpc.Server) error { return nil }

func (otherService) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return struct{}{}, nil
}
