package shm

import (
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/testing/transporttest"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

func FuzzAddress(f *testing.F) {
	f.Add(start(f, 4096, nil).Address())
	f.Add([]byte(`{"version":1,"socket":"@kvhaul-shm-","key":""}`))
	f.Add([]byte("null"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if a, err := parseAddress(data); err == nil {
			require.Len(t, a.Key, len(gate.Key{}))
			require.True(t, strings.HasPrefix(a.Socket, socketPrefix))
		}
	})
}

// FuzzGrant sends any bytes with any number of descriptors. None may be left open.
func FuzzGrant(f *testing.F) {
	fd := int(start(f, 4096, nil).regions[0].File.Fd())
	f.Add([]byte{version}, uint8(1))
	f.Add([]byte{version}, uint8(0))
	f.Add([]byte{version}, uint8(maxRegions+1))
	f.Add([]byte{version + 1}, uint8(2))
	f.Add([]byte{version, 0, 0}, uint8(1))
	f.Fuzz(func(t *testing.T, body []byte, count uint8) {
		if len(body) == 0 || len(body) > 4096 || count > 2*maxRegions {
			t.Skip("not one message")
		}
		producer, consumer := socketPair(t)
		_, _, err := producer.WriteMsgUnix(body, unix.UnixRights(slices.Repeat([]int{fd}, int(count))...), nil)
		require.NoError(t, err)

		before := transporttest.Descriptors(t)
		files, err := receiveGrant(consumer)
		valid := slices.Equal(body, []byte{version}) && count >= 1 && count <= maxRegions
		require.Equal(t, valid, err == nil, "the error is %v", err)
		closeAll(files)
		require.Equal(t, before, transporttest.Descriptors(t))
	})
}

func socketPair(t *testing.T) (a, b *net.UnixConn) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	end := func(fd int) *net.UnixConn {
		file := os.NewFile(uintptr(fd), "socket")
		defer file.Close()
		c, err := net.FileConn(file)
		require.NoError(t, err)
		t.Cleanup(func() { c.Close() })
		return c.(*net.UnixConn)
	}
	return end(fds[0]), end(fds[1])
}
