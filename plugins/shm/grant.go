package shm

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/sdk"
)

// The grant is the protocol's only message after the proof of the key. It is one byte, the
// version, and carries a descriptor for each region, in order.
const maxRegions = 64

func sendGrant(c *net.UnixConn, regions []sdk.Region) error {
	fds := make([]int, len(regions))
	for i, r := range regions {
		fds[i] = int(r.File.Fd())
	}
	_, _, err := c.WriteMsgUnix([]byte{version}, unix.UnixRights(fds...), nil)
	return err
}

// receiveGrant returns files that the caller must close.
func receiveGrant(c *net.UnixConn) ([]*os.File, error) {
	body, control := make([]byte, 2), make([]byte, unix.CmsgSpace(4*maxRegions))
	n, controlLen, flags, _, err := c.ReadMsgUnix(body, control)
	if err != nil {
		return nil, err
	}
	files := passedFiles(control[:controlLen])
	switch {
	case n == 0:
		err = io.EOF
	case flags&unix.MSG_CTRUNC != 0:
		err = fmt.Errorf("the peer's arena did not arrive, most likely for %w", unix.EMFILE)
	case n != 1 || body[0] != version || len(files) == 0:
		err = fmt.Errorf("the peer sent %x and %d descriptors, which is not a grant", body[:n], len(files))
	default:
		return files, nil
	}
	closeAll(files)
	return nil, err
}

func passedFiles(control []byte) (files []*os.File) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote them
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m) // other kinds of message hold no descriptors
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "peer's arena"))
		}
	}
	return files
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

// checkSealed refuses a file that could shrink, since reading past its end is a SIGBUS.
func checkSealed(f *os.File) error {
	if seals, err := unix.FcntlInt(f.Fd(), unix.F_GET_SEALS, 0); err != nil || seals&unix.F_SEAL_SHRINK == 0 {
		return errors.New("it is not a memfd sealed against shrinking")
	}
	return nil
}
