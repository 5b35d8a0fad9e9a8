// Package pluginpb is the protocol between a host and its plugins, as both ends speak it.
package pluginpb

import (
	"context"

	"github.com/hashicorp/go-plugin"
	"google.golang.org/grpc"
)

const (
	// MaxCommand and MaxReport are the sizes of the largest message to and from a plugin.
	MaxCommand = 64 << 20
	MaxReport  = 1 << 20

	// Window is the flow-control window of both ends. A fixed one spares gRPC the pings with
	// which it would measure the link.
	Window = 4 << 20
)

// Handshake is what go-plugin checks before any call is made.
var Handshake = plugin.HandshakeConfig{
	ProtocolVersion:  1,
	MagicCookieKey:   "KVHAUL_PLUGIN",
	MagicCookieValue: "transport",
}

// Set describes the service to go-plugin. A host passes no server.
func Set(server PluginServer) plugin.PluginSet {
	return plugin.PluginSet{SetKey: &service{server: server}}
}

// SetKey is the name under which go-plugin dispenses a PluginClient.
const SetKey = "transport"

type service struct {
	plugin.NetRPCUnsupportedPlugin
	server PluginServer
}

func (s *service) GRPCServer(_ *plugin.GRPCBroker, g *grpc.Server) error {
	RegisterPluginServer(g, s.server)
	return nil
}

func (*service) GRPCClient(_ context.Context, _ *plugin.GRPCBroker, c *grpc.ClientConn) (any, error) {
	return NewPluginClient(c), nil
}

// MaxCounters is how many names of counters a host takes from a plugin.
const MaxCounters = 32

// ProbeBytes is the size of the SDK's region for probes. It is many packets of any size, and still takes under a
// second on a link of 3 Mbit/s.
const ProbeBytes = 256 << 10
