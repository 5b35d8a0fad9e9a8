package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
)

// mapArena takes the one message of an arena socket and maps the descriptor that comes with it.
func mapArena(ctx context.Context, socket string) (incarnation string, _ *arena.Mapping, _ error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return "", nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	line, control := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	n, controlLen, _, _, err := conn.(*net.UnixConn).ReadMsgUnix(line, control)
	if err != nil {
		return "", nil, errors.Join(ctx.Err(), err)
	}
	file, err := receivedFile(control[:controlLen])
	if err != nil {
		return "", nil, fmt.Errorf("%w, and says %q", err, strings.TrimSpace(string(line[:n])))
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return "", nil, err
	}
	mapping, err := arena.Map(file, int(info.Size()), true)
	return strings.TrimSpace(string(line[:n])), mapping, err
}

func receivedFile(control []byte) (*os.File, error) {
	if messages, err := unix.ParseSocketControlMessage(control); err == nil && len(messages) == 1 {
		if fds, err := unix.ParseUnixRights(&messages[0]); err == nil && len(fds) == 1 {
			return os.NewFile(uintptr(fds[0]), "kvhaul-arena"), nil
		}
	}
	return nil, errors.New("the message has no descriptor")
}
