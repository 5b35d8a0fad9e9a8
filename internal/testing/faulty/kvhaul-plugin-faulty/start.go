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
	"github.com/kvhaul/kvhaul/internal/testing/faulty"
)

// beforeHandshake does what the fault asks for before the handshake. It returns if the start is to go on.
func beforeHandshake(f faulty.Fault) {
	given := os.Getenv(plugin.EnvUnixSocketDir)
	switch f {
	case faulty.ExitAtStart:
		fmt.Fprintln(os.Stderr, faulty.ErrorText)
		os.Exit(0)
	case faulty.Silent:
		fmt.Fprintln(os.Stderr, faulty.ErrorText)
		hang()
	case faulty.WrongVersion:
		handshake("1|99|unix|%s|grpc|", given)
	case faulty.Certificate:
		handshake("1|1|unix|%s|grpc|"+strings.Repeat("MIIB", 100), given)
	case faulty.StraySocket:
		handshake("1|1|unix|%s|grpc|", testDir())
	case faulty.NetRPC:
		handshake("1|1|unix|%s|netrpc|", given)
	case faulty.HangAfterHandshake:
		handshake("1|1|unix|%s|grpc|", given)
	case faulty.OtherService:
		plugin.Serve(&plugin.ServeConfig{
			HandshakeConfig: pluginpb.Handshake, Plugins: plugin.PluginSet{"other": otherService{}}, GRPCServer: plugin.DefaultGRPCServer,
		})
		os.Exit(3)

	case faulty.Banner:
		fmt.Print("libwidget 4.2 | all rights reserved\n\x1b[2Jloading... ")
	case faulty.OddJSON:
		for _, line := range []string{
			`{"@timestamp":1}`, `{"@message":7}`, `{"@level":[],"@message":"odd level"}`,
			`{"@message":"odd field","a":{"b":null}}`, `{`, `null`, "\xff\xfe",
		} {
			fmt.Fprintln(os.Stderr, line)
		}
	case faulty.Flood:
		go flood(os.Stdout, "line %d of the flood\n")
		go flood(os.Stderr, `{"@level":"error","@message":"line %d of the flood"}`+"\n")
	case faulty.EndlessLine:
		go flood(os.Stderr, strings.Repeat("x", 4000)+"%d")
	case faulty.LeaveChild, faulty.EscapedChild:
		// The child also inherits the arena's descriptor, which is not yet closed on exec.
		child := exec.Command(os.Args[0], idleChild)
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
		child.SysProcAttr = &syscall.SysProcAttr{Setpgid: f == faulty.EscapedChild}
		check(child.Start())
	}
}

// handshake listens on a socket in dir, prints a line that names it, and does no more.
func handshake(format, dir string) {
	socket := filepath.Join(dir, "s")
	listener := must(net.Listen("unix", socket))
	defer listener.Close()
	fmt.Printf(format+"\n", socket)
	hang()
}

func flood(out *os.File, format string) {
	for i := 0; ; i++ {
		fmt.Fprintf(out, format, i)
	}
}

type otherService struct{ plugin.NetRPCUnsupportedPlugin }

func (otherService) GRPCServer(*plugin.GRPCBroker, *grpc.Server) error { return nil }

func (otherService) GRPCClient(context.Context, *plugin.GRPCBroker, *grpc.ClientConn) (any, error) {
	return struct{}{}, nil
}
