package chaos

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/kvhaul/kvhaul/internal/tools/rig"
)

const (
	burstPulls = 12
	// floodConnections, to each port, are more than a server keeps for strangers.
	floodConnections = 300
)

// burst asks for many pulls at once. Their deadlines go from 1 ms to 512 ms, so that some pass in the
// queue and some in mid-read. The last two have the usual one, and must end ok.
func burst(s *injection) error {
	rig.Thaw(s.consumer.plugin)
	var all []*request
	for i := range burstPulls {
		if q := s.newRequest(s.route, 0, victimTokens/8); q != nil {
			if all = append(all, q); i < burstPulls-2 {
				q.timeoutMS = 1 << i
				q.failureExpected.Store(true)
			}
		}
	}
	s.submitAll(all)
	s.bystanders = append(s.bystanders, all...)
	return nil
}

// killPlugin is the ending of the faults that would do no harm unless a plugin had to be replaced.
var killPlugin = crashPlugin(syscall.SIGKILL)

// blockLog gives a host something to say while nobody reads its log.
func blockLog(s *injection) error {
	open, err := s.target.log.Shut(s.target.incarnation.Load().Host)
	if err != nil {
		return cannot{err}
	}
	s.undo = open
	return killPlugin(s)
}

// floodPorts has a new consumer's plugin reach the producer through a crowd of silent connections.
// They go to the producer's API socket, and to every TCP port of that host and its plugin.
func floodPorts(s *injection) error {
	l := s.producer.incarnation.Load()
	addresses := []net.Addr{&net.UnixAddr{Net: "unix", Name: l.Socket}}
	for _, p := range []*os.Process{l.Process, s.producer.plugin} {
		ports, err := rig.Ports(p)
		if err != nil {
			return cannot{err}
		}
		addresses = append(addresses, ports...)
	}
	var crowd []net.Conn
	s.undo = func() {
		for _, conn := range crowd {
			conn.Close()
		}
	}
	for _, a := range addresses {
		for range floodConnections {
			conn, err := net.DialTimeout(a.Network(), a.String(), s.Stall)
			if err != nil {
				return cannot{fmt.Errorf("after %d connections: %w", len(crowd), err)}
			}
			crowd = append(crowd, conn)
		}
	}
	return killPlugin(s)
}

// removeTempDir also removes whatever has leaked into the folder, so the audit sees only later leaks.
func removeTempDir(s *injection) error {
	dir := rig.TempDir(s.dir)
	if err := os.RemoveAll(dir); err != nil {
		return cannot{err}
	}
	return errors.Join(killPlugin(s), os.MkdirAll(dir, 0o700))
}
