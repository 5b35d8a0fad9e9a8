// Package attach lets a host use a plugin that is already running, as under a debugger.
//
// The plugin listens on a unix socket. The host sends one message with what a child would inherit: the variables to
// set, each ended by a zero byte, and the descriptors from 0 on. From there on all is as after a launch.
package attach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	network        = "unixpacket"
	maxMessage     = 128 << 10
	maxDescriptors = 64
)

// IsSocket reports whether path names a socket, at which a plugin may be waiting.
func IsSocket(path string) bool {
	info, err := os.Stat(path)
	return err == nil && info.Mode().Type() == fs.ModeSocket
}

// Connect hands env and files to the plugin that waits at path, and returns its process id.
func Connect(ctx context.Context, path string, env []string, files []*os.File) (pid int, err error) {
	c, err := new(net.Dialer).DialContext(ctx, network, path)
	if err != nil {
		return 0, fmt.Errorf("no plugin waits at %s, so start one with --debug: %w", path, err)
	}
	defer c.Close()
	if pid, err = peerOf(c.(*net.UnixConn)); err != nil {
		return 0, err
	}
	var descriptors []int
	for _, f := range files {
		descriptors = append(descriptors, int(f.Fd()))
	}
	_, _, err = c.(*net.UnixConn).WriteMsgUnix([]byte(strings.Join(env, "\x00")+"\x00"), unix.UnixRights(descriptors...), nil)
	return pid, err
}

// Accept calls listening, and waits at path for one host. It sets the variables that the host sends, and returns the
// descriptors. It leaves the socket's file, so that a host that restarts the plugin can say that none is waiting.
func Accept(path string, listening func()) (descriptors []uintptr, err error) {
	if IsSocket(path) {
		os.Remove(path)
	}
	l, err := net.ListenUnix(network, &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	l.SetUnlinkOnClose(false)
	defer l.Close()
	listening()
	c, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	defer c.Close()
	if _, err := peerOf(c); err != nil {
		return nil, err
	}
	message, control := make([]byte, maxMessage), make([]byte, unix.CmsgSpace(4*maxDescriptors))
	size, controlSize, _, _, err := c.ReadMsgUnix(message, control)
	if err != nil {
		return nil, err
	}
	rights, _ := unix.ParseSocketControlMessage(control[:controlSize]) // the kernel wrote it
	for i := range rights {
		received, _ := unix.ParseUnixRights(&rights[i]) // any other kind of message has none
		for _, fd := range received {
			descriptors = append(descriptors, uintptr(fd))
		}
	}
	if len(descriptors) < 3 {
		return nil, errors.New("what connected is not a kvhaul host")
	}
	for entry := range strings.SplitSeq(string(message[:size]), "\x00") {
		if name, value, ok := strings.Cut(entry, "="); ok {
			err = errors.Join(err, os.Setenv(name, value))
		}
	}
	return descriptors, err
}

// peerOf returns the process at the other end, which must be this user's: a plugin is given the arena.
func peerOf(c *net.UnixConn) (pid int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	if failed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) }); failed != nil || err != nil {
		return 0, errors.Join(failed, err)
	}
	if int(peer.Uid) != os.Geteuid() || peer.Pid == 0 {
		return 0, fmt.Errorf("the other end of the socket belongs to user %d, or is in another container: run the host and the plugin side by side", peer.Uid)
	}
	return int(peer.Pid), nil
}
