package core

import (
	"fmt"

	"github.com/kvhaul/kvhaul/host/internal/layout"
	"github.com/kvhaul/kvhaul/host/internal/peerpb"
)

// protocol numbers the side channel's messages and their meaning. Raise it with any change that a
// peer could not ignore.
const protocol = 2

// Hello returns the message with which this host introduces itself.
func (c *Config) Hello() *peerpb.Hello {
	return &peerpb.Hello{
		Name: c.Name, Incarnation: c.Incarnation, Cache: cacheProto(c.Cache),
		Protocol: protocol, ProtocolName: fmt.Sprintf("protocol %d, in place of protocol 1", protocol),
	}
}

// Negotiate returns a peer's cache, or why no request can pass between that peer and us. Both ends
// of a link come to the same answer. The error completes a sentence about the peer.
func (c *Config) Negotiate(theirs *peerpb.Hello) (*layout.Geometry, error) {
	if spoken := max(theirs.GetProtocol(), 1); spoken != protocol {
		return nil, fmt.Errorf("speaks protocol %d, and this host protocol %d: run the same release of kvhaul on both", spoken, protocol)
	}
	g, problems := layout.New(cacheSpec(theirs.GetCache()))
	if problems != nil {
		return nil, fmt.Errorf("has a cache that this host cannot read: its %s %s", problems[0].Key, problems[0].Message)
	}
	if err := c.Cache.Compatible(g); err != nil {
		return nil, fmt.Errorf("has another cache: %w", err)
	}
	return g, nil
}
