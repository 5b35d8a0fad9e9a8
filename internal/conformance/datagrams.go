package conformance

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const maxDatagram = 64 * kib

// A flow is the link of one sender's datagrams to a relay. As behind a NAT, they go on from a socket of its own.
type flow struct {
	front  *net.UDPConn // the relay's
	sender netip.AddrPort
	back   *net.UDPConn
	losing atomic.Int32 // how many of the next datagrams are dropped
}

// A flow has no connection to end. Its cuts are losses, since to lose all would take a plugin's whole timeout to show.
func (f *flow) finish() { f.losing.Store(1) }
func (f *flow) reset()  { f.losing.Store(4) }
func (f *flow) close()  { f.back.Close() }

// Write sends to the sender.
func (f *flow) Write(b []byte) (int, error) { return f.front.WriteToUDPAddrPort(b, f.sender) }

// openDatagrams is open for a UDP port.
func (n *network) openDatagrams(r *relay) error {
	front, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(r.from.AddrPort))
	if err != nil {
		return err
	}
	_ = front.SetReadBuffer(4 * mib) // all flows share it, and it works with less
	r.listener = front
	to := net.UDPAddrFromAddrPort(r.to.AddrPort)
	n.running.Go(func() {
		flows, buffer := map[netip.AddrPort]*flow{}, make([]byte, maxDatagram)
		defer func() {
			for _, f := range flows {
				f.close()
			}
		}()
		for {
			size, sender, err := front.ReadFromUDPAddrPort(buffer)
			if err != nil {
				return
			}
			if flows[sender] == nil {
				back, err := net.DialUDP("udp", nil, to)
				if err != nil {
					continue
				}
				flows[sender] = &flow{front: front, sender: sender, back: back}
				n.change(func() { n.accepted++ })
				n.running.Add(1)
				go n.pumpDown(flows[sender])
			}
			n.passDatagram(flows[sender], up, flows[sender].back, buffer[:size])
		}
	})
	return nil
}

func (n *network) pumpDown(f *flow) {
	defer n.running.Done()
	for buffer := make([]byte, maxDatagram); ; {
		if size, err := f.back.Read(buffer); err == nil {
			n.passDatagram(f, down, f, buffer[:size])
		} else if errors.Is(err, net.ErrClosed) { // any other tells of a port that is closed
			return
		}
	}
}

// passDatagram is pass for what cannot be split. A trap acts before the datagram in which its bytes run out.
func (n *network) passDatagram(f *flow, d direction, to io.Writer, b []byte) {
	_, shape, sprung := n.admit(d, len(b))
	if sprung != nil {
		n.spring(sprung, f)
		n.admit(d, 0) // the act may have held the network
	}
	switch {
	case f.losing.Load() > 0:
		f.losing.Add(-1)
	case shape != nil:
		_ = shape(to, b) // a datagram may be lost
	default:
		_, _ = to.Write(b)
	}
}

// sendLater leaves the datagrams that follow to pass this one.
func sendLater(delay time.Duration, w io.Writer, b []byte) {
	kept := slices.Clone(b)
	time.AfterFunc(delay, func() { _, _ = w.Write(kept) })
}

// disorderly is a shape that loses, repeats and reorders datagrams.
func disorderly(w io.Writer, b []byte) (err error) {
	switch rand.IntN(30) {
	case 0:
	case 1, 2:
		sendLater(2*time.Millisecond, w, b)
	case 3, 4:
		sendLater(2*time.Millisecond, w, b)
		fallthrough
	default:
		_, err = w.Write(b)
	}
	return err
}

// narrow returns the shape of a link that takes perByte for each byte, and drops what would queue for too long.
// Short datagrams, which are likely acknowledgements, pass at once.
func narrow(perByte time.Duration) func(io.Writer, []byte) error {
	const short, longestWait = 200, 500 * time.Millisecond
	var mu sync.Mutex
	var free time.Time
	return func(w io.Writer, b []byte) (err error) {
		if len(b) < short {
			_, err = w.Write(b)
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		if wait := max(time.Until(free), 0); wait < longestWait {
			free = time.Now().Add(wait + perByte*time.Duration(len(b)))
			sendLater(time.Until(free), w, b)
		}
		return nil
	}
}
