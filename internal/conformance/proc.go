package conformance

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	promfs "github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// A process is a process id, looked up in /proc. One that has gone holds nothing.
type process int

func (p process) stat() procfs.Stat { return procfs.StatOf(int(p)) }

// hasThread reports whether a thread is in one of the given states.
func (p process) hasThread(states string) bool {
	return strings.ContainsAny(procfs.Threads(int(p)), states)
}

// descriptors returns the path of the link in /proc for each of p's descriptors.
func (p process) descriptors() []string {
	links, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p)) // the pattern is well formed
	return links
}

// sockets returns a test for whether p now holds the socket with a given inode.
func (p process) sockets() func(inode string) bool {
	held := map[string]bool{}
	for _, link := range p.descriptors() {
		target, _ := os.Readlink(link)
		held[target] = true
	}
	return func(inode string) bool { return held["socket:["+inode+"]"] }
}

// Linux doubles socketBuffer, and each end has one. So a connection holds less than owed.
const socketBuffer, owed = 96 * kib, 768 * kib

// shrinkBuffers makes p's TCP sockets hold little, and those that its listeners will accept. On
// loopback one would hold a whole slice. It does nothing where the kernel does not let it.
func (p process) shrinkBuffers() {
	pidfd, err := unix.PidfdOpen(int(p), 0)
	if err != nil {
		return
	}
	defer unix.Close(pidfd)
	for _, link := range p.descriptors() {
		number, _ := strconv.Atoi(filepath.Base(link)) // the kernel wrote it
		if fd, err := unix.PidfdGetfd(pidfd, number, 0); err == nil {
			if protocol, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_MPTCP {
				for _, buffer := range []int{unix.SO_SNDBUF, unix.SO_RCVBUF} {
					_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, buffer, socketBuffer) // the check then only sees less
				}
			}
			unix.Close(fd)
		}
	}
}

// A port is where a socket takes connections or datagrams.
type port struct {
	netip.AddrPort
	udp bool
}

func (p port) addr() net.Addr {
	if p.udp {
		return net.UDPAddrFromAddrPort(p.AddrPort)
	}
	return net.TCPAddrFromAddrPort(p.AddrPort)
}

// listeners returns the ports of those sockets whose inodes pass a test, TCP's first.
func listeners(wanted func(inode string) bool) (found []port) {
	const listening, unconnected = "0A", "07"
	for _, at := range socketsIn("tcp", listening, wanted) {
		found = append(found, port{at, false})
	}
	for _, at := range socketsIn("udp", unconnected, wanted) {
		found = append(found, port{at, true})
	}
	return found
}

func socketsIn(protocol, inState string, wanted func(inode string) bool) (found []netip.AddrPort) {
	const local, state, inode = 1, 3, 9 // columns
	for _, row := range slices.Concat(table("/proc/net/"+protocol, inode+1), table("/proc/net/"+protocol+"6", inode+1)) {
		if row[state] != inState || !wanted(row[inode]) {
			continue
		}
		words, hex, _ := strings.Cut(row[local], ":")
		var ip []byte
		for word := range slices.Chunk([]byte(words), 8) {
			n, _ := strconv.ParseUint(string(word), 16, 32) // the kernel wrote it
			ip = binary.NativeEndian.AppendUint32(ip, uint32(n))
		}
		addr, _ := netip.AddrFromSlice(ip)
		number, _ := strconv.ParseUint(hex, 16, 16)
		found = append(found, netip.AddrPortFrom(addr.Unmap(), uint16(number)))
	}
	slices.SortFunc(found, netip.AddrPort.Compare)
	return slices.Compact(found)
}

func (p process) listeners() []port { return listeners(p.sockets()) }

// unixListeners returns the abstract unix sockets on which p listens.
func (p process) unixListeners() (found []*net.UnixAddr) {
	const flags, kind, inode, path = 3, 4, 6, 7 // columns
	const listening = "00010000"
	holds := p.sockets()
	for _, row := range table("/proc/net/unix", path+1) {
		if holds(row[inode]) && row[flags] == listening && row[path][0] == '@' {
			found = append(found, &net.UnixAddr{Name: row[path], Net: map[string]string{"0001": "unix", "0005": "unixpacket"}[row[kind]]})
		}
	}
	return found
}

// writtenFiles returns the paths that p has open for writing, has mapped shared, or listens on.
func (p process) writtenFiles() (paths []string) {
	for _, link := range p.descriptors() {
		if info, err := os.Lstat(link); err == nil && info.Mode()&0o200 != 0 {
			target, _ := os.Readlink(link)
			paths = append(paths, target)
		}
	}
	maps, _ := procfs.Maps(int(p))
	for _, m := range maps {
		if *m.Perms == (promfs.ProcMapPermissions{Read: true, Write: true, Shared: true}) {
			paths = append(paths, m.Pathname)
		}
	}
	const inode = 6 // the column before the path
	holds := p.sockets()
	for _, row := range table("/proc/net/unix", inode+1) {
		if holds(row[inode]) {
			paths = append(paths, strings.Join(row[inode+1:], " "))
		}
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !filepath.IsAbs(path) })
}

// sysvSegments names the System V shared memory that p has made since a time. Such memory
// outlives the process.
func (p process) sysvSegments(since time.Time) (names []string) {
	const id, creator, changed = 1, 4, 13 // columns
	for _, row := range table("/proc/sysvipc/shm", changed+1) {
		if at, _ := strconv.ParseInt(row[changed], 10, 64); row[creator] == strconv.Itoa(int(p)) && at >= since.Unix() {
			names = append(names, "System V segment "+row[id])
		}
	}
	return names
}

// table returns the fields of each line of a file that has at least so many. It is for the files
// that prometheus/procfs does not cover: it has no reader of System V segments, its TCP readers
// are deprecated, and it cuts a unix socket's path at the first space.
func table(path string, fields int) (rows [][]string) {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if row := strings.Fields(line); len(row) >= fields {
			rows = append(rows, row)
		}
	}
	return rows
}

// madeSince reports whether path exists and is known to have been created since a time.
func madeSince(path string, since time.Time) bool {
	var s unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &s)
	return err == nil && s.Mask&unix.STATX_BTIME != 0 && !time.Unix(s.Btime.Sec, int64(s.Btime.Nsec)).Before(since)
}
