package peerlink

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"

	"google.golang.org/grpc/status"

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
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.New("it accepted the connection, and closed it during the handshake: it may be ending, be no kvhaul host, " +
			"or have waited in vain for packets that are too large for the MTU of the path")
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

// broken returns why gRPC says that a link has ended, in words that an operator can use.
func broken(err error) error {
	message := status.Convert(err).Message()
	if strings.Contains(message, io.EOF.Error()) {
		message = "the connection was closed at its end"
	}
	return errors.New(message)
}
