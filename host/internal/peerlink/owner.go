package peerlink

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// checkOwner returns nil if the other end of a connection within this machine belongs to our own user.
// That end must have been accepted, since until then it may belong to nobody.
func checkOwner(c net.Conn) error {
	ours, theirs := c.LocalAddr().(*net.TCPAddr), c.RemoteAddr().(*net.TCPAddr)
	owner, err := ownerOf(theirs, ours)
	if errors.Is(err, unix.ENOENT) && knowsTCP() {
		return fmt.Errorf("the other end has closed the connection: %w", io.ErrUnexpectedEOF)
	}
	switch {
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ENFILE):
		return err
	case err != nil:
		return fmt.Errorf("%w: this system does not tell which user is at the other end (%w), so set a secret", ErrUnauthorized, err)
	case int(owner) != os.Geteuid():
		return fmt.Errorf("%w: it runs as user %d and this host as user %d, and hosts of two users need a secret", ErrUnauthorized, owner, os.Geteuid())
	}
	return nil
}

// knowsTCP reports whether the kernel can look up TCP sockets through sock_diag. It finds out by looking up a
// socket of our own.
func knowsTCP() bool {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return true // there is no telling now
	}
	defer l.Close()
	_, err = ownerOf(l.Addr().(*net.TCPAddr), &net.TCPAddr{IP: net.IPv4zero})
	return !errors.Is(err, unix.ENOENT)
}

// These are the messages of sock_diag(7).
type (
	socketID struct {
		LocalPort, RemotePort [2]byte
		Local, Remote         [16]byte
		Interface             uint32
		Cookie                uint64
	}
	diagRequest struct {
		unix.NlMsghdr
		Family, Protocol, _, _ uint8
		States                 uint32
		ID                     socketID
	}
	diagReply struct {
		unix.NlMsghdr
		Family, State, _, _ uint8
		ID                  socketID
		_, _, _, UID, Inode uint32
	}
)

// ownerOf asks the kernel whose the open TCP socket with those two addresses is. It returns ENOENT if there is none.
func ownerOf(local, remote *net.TCPAddr) (uid uint32, err error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return 0, os.NewSyscallError("opening sock_diag", err)
	}
	defer unix.Close(fd)

	request := diagRequest{Family: unix.AF_INET6, Protocol: unix.IPPROTO_TCP, States: ^uint32(0), ID: socketID{Cookie: ^uint64(0)}}
	request.NlMsghdr = unix.NlMsghdr{Len: uint32(binary.Size(request)), Type: unix.SOCK_DIAG_BY_FAMILY, Flags: unix.NLM_F_REQUEST}
	ips := [2]net.IP{local.IP, remote.IP}
	if local.IP.To4() != nil {
		request.Family, ips = unix.AF_INET, [2]net.IP{local.IP.To4(), remote.IP.To4()}
	}
	copy(request.ID.Local[:], ips[0])
	copy(request.ID.Remote[:], ips[1])
	binary.BigEndian.PutUint16(request.ID.LocalPort[:], uint16(local.Port))
	binary.BigEndian.PutUint16(request.ID.RemotePort[:], uint16(remote.Port))
	message, _ := binary.Append(nil, binary.NativeEndian, request) // its size is fixed
	if _, err := unix.Write(fd, message); err != nil {
		return 0, os.NewSyscallError("asking sock_diag", err)
	}

	answer := make([]byte, 4096)
	if _, _, err := unix.Recvfrom(fd, answer, unix.MSG_DONTWAIT); err != nil { // the write has queued it
		return 0, os.NewSyscallError("reading sock_diag", err)
	}
	var reply diagReply
	_, _ = binary.Decode(answer, binary.NativeEndian, &reply) // the buffer is long enough
	switch {
	case reply.Type != unix.SOCK_DIAG_BY_FAMILY:
		return 0, os.NewSyscallError("sock_diag", unix.Errno(-int32(binary.NativeEndian.Uint32(answer[unix.NLMSG_HDRLEN:]))))
	case reply.Inode == 0 || reply.ID.RemotePort != request.ID.RemotePort:
		// Neither answer is about our connection: a closed socket is shown as root's, and for one that is gone the
		// kernel may return the listener on its port.
		return 0, unix.ENOENT
	}
	return reply.UID, nil
}
