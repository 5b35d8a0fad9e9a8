package sidecar

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const roundTrip = 100 * time.Millisecond

// distantMirror makes the machine's own 10.9.0.1 answer at 10.9.0.2, a round trip away.
func (m *machine) distantMirror() {
	var fd int
	request, err := unix.NewIfreq("mirror")
	require.NoError(m.t, err)
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	m.within(func() {
		if fd, err = unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0); err == nil {
			err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
		}
	})
	if err != nil {
		m.t.Skip("this needs a tun device: ", err)
	}
	tun := os.NewFile(uintptr(fd), "mirror")
	m.t.Cleanup(func() { tun.Close() })
	// With so large a packet, TCP's first window has room for all of a small pull.
	m.sh("ip address add 10.9.0.1/24 dev mirror; ip link set mirror up mtu 65000")

	type packet struct {
		due   time.Time
		bytes []byte
	}
	onTheWay := make(chan packet, 1024)
	go func() {
		defer close(onTheWay)
		for buffer := make([]byte, 1<<16); ; {
			n, err := tun.Read(buffer)
			if err != nil {
				return
			}
			if p := buffer[:n]; p[0]>>4 == 4 { // swapping the addresses changes no checksum
				onTheWay <- packet{time.Now().Add(roundTrip / 2), slices.Concat(p[:12], p[16:20], p[12:16], p[20:])}
			}
		}
	}()
	go func() {
		for p := range onTheWay {
			time.Sleep(time.Until(p.due))
			_, _ = tun.Write(p.bytes) // it fails only once the benchmark is over
		}
	}()
}

// BenchmarkRoundTrips counts those of a small pull over encrypted tcp.
func BenchmarkRoundTrips(b *testing.B) {
	if os.Getuid() != 0 {
		b.Skip("this needs root, or `unshare --map-root-user`, for a network of its own")
	}
	m, settings := newMachine(b), only("tcp")
	m.distantMirror()
	settings["listen"], settings["advertise"] = "10.9.0.1:0", "10.9.0.2"
	producer, consumer := m.configure(settings).start(), m.configure(settings).start()
	report := func(name string, took time.Duration) { b.ReportMetric(float64(took)/float64(roundTrip), name) }

	for i := range b.N {
		for _, name := range []string{"cold", "warm"} {
			id := fmt.Sprint(name, i)
			event := consumer.pull(id, producer.offer(id))
			require.True(b, event.OK() && producer.event().OK(), "%+v", event)
			report(name, time.Duration(event.MS.Total*float64(time.Millisecond)))
		}

		ticket := api.Ticket{Address: producer.status().Address, Key: strings.Repeat("a", 32)}
		require.NoError(b, consumer.Pull(b.Context(), api.Pull{ID: "ahead", Tickets: []api.Ticket{ticket}, Blocks: targetBlocks}))
		time.Sleep(roundTrip)
		began := time.Now()
		_, err := producer.Offer(b.Context(), api.Offer{ID: "ahead", Key: ticket.Key, Blocks: sourceBlocks, Tokens: tokens})
		require.NoError(b, err)
		require.True(b, consumer.event().OK())
		report("from-offer", time.Since(began))
		require.True(b, producer.event().OK())
	}
}
