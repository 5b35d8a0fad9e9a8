package peerlink

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

// explain adds the likely cause to the error of a failed dial.
func (t *Trust) explain(address string, err error) error {
	if bad, ok := errors.AsType[tls.RecordHeaderError](err); ok && strings.HasPrefix(gate.ErrTurnedAway.Error(), string(bad.RecordHeader[:])) {
		return fmt.Errorf("%w, so raise `ulimit -n` there", gate.ErrTurnedAway)
	}
	if gate.Exhausted(err) {
		return fmt.Errorf("this host is out of file descriptors, so raise `ulimit -n` here: %w", err)
	}
	failed, ok := errors.AsType[*net.OpError](err)
	if !ok || failed.Op != "dial" || failed.Addr == nil || errors.Is(err, ErrUnauthorized) {
		return err
	}
	_, notLiteral := netip.ParseAddrPort(address)
	switch to := ip(failed.Addr.String()); {
	case to.Is6() && to.IsLinkLocalUnicast():
		return fmt.Errorf("%w (that address is link-local, so it works only if this machine's interface on that link "+
			"has the same name: the producer should advertise a routable address)", err)
	case to.IsLoopback() && notLiteral != nil:
		return fmt.Errorf("%w (that name is loopback on this machine: if the producer is on another, see /etc/hosts here)", err)
	case to.IsLoopback() && t.secret: // a host without a secret has no remote peers, so loopback is no surprise there
		return fmt.Errorf("%w (that address is loopback: a producer on another machine must listen on and advertise a routable one)", err)
	}
	return err
}
