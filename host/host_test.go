package host_test

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func TestMain(m *testing.M) {
	// An example has no testing.T to build a plugin with, so it finds one on PATH as a user's program does.
	plugins := filepath.Dir(testbin.Build(mainTB{}, "cmd/kvhaul-plugin-tcp"))
	os.Setenv("PATH", plugins+string(os.PathListSeparator)+os.Getenv("PATH"))
	goleak.VerifyTestMain(m)
}

// mainTB is the part of testing.TB that testbin.Build uses, for a call outside any test.
type mainTB struct{ testing.TB }

func (mainTB) Helper()                           {}
func (mainTB) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }

// waitTimeout bounds a wait that should take milliseconds, on a machine that may be very busy.
const waitTimeout = time.Minute

func smallConfig(t testing.TB) host.Config {
	return host.Config{
		Listen: "127.0.0.1:0", Logger: hclog.NewNullLogger(),
		Cache:      host.Cache{Model: "m", DType: "int8", Layers: 1, KVHeads: 1, HeadSize: 4, Blocks: 64, MLA: true},
		Transports: []host.Transport{{Name: "tcp", Path: testbin.Build(t, "cmd/kvhaul-plugin-tcp")}},
		Timeouts:   host.Timeouts{Start: waitTimeout, Stall: waitTimeout, Drain: time.Millisecond},
	}
}

func openHost(t testing.TB, cfg host.Config) *host.Host {
	h, err := host.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, h.Close()) })
	return h
}

func nextEvent(t testing.TB, h *host.Host) host.Event {
	ctx, cancel := context.WithTimeout(t.Context(), waitTimeout)
	defer cancel()
	e, err := h.Next(ctx)
	require.NoError(t, err)
	return e
}

func TestARestartIgnoresWhatTheEngineChangedSinceOpen(t *testing.T) {
	cfg := smallConfig(t)
	tcp := &cfg.Transports[0]
	t.Chdir(filepath.Dir(tcp.Path))
	tcp.Path, tcp.Options = ".", map[string]string{}
	h := openHost(t, cfg)
	t.Chdir(t.TempDir())
	tcp.Options["unknown"] = "1"

	require.NoError(t, syscall.Kill(h.Status().Transports[0].PID, syscall.SIGKILL))
	require.Eventually(t, func() bool {
		now := h.Status().Transports[0]
		return now.State == "down" || now.State == "ready" && now.Restarts == 1
	}, waitTimeout, time.Millisecond)
	assert.EqualValues(t, "ready", h.Status().Transports[0].State)
}

func TestConcurrentCallersGetOneEventForEachRequest(t *testing.T) {
	const callers, each, blockBytes = 8, 25, 64
	producer, consumer := openHost(t, smallConfig(t)), openHost(t, smallConfig(t))
	ended := make([]chan host.Event, callers)
	var all sync.WaitGroup
	for i := range callers {
		ended[i] = make(chan host.Event, 1)
		all.Go(func() {
			for range each {
				e := nextEvent(t, consumer)
				ended[e.ID[0]-'a'] <- e
			}
		})
	}
	for i := range callers {
		all.Go(func() {
			for round := range each {
				id := string(rune('a'+i)) + string(rune('a'+round))
				block := i * 8
				copy(producer.Arena()[block*blockBytes:], id)
				ticket, err := producer.Offer(host.Offer{ID: id, Blocks: []int{block}, Tokens: 16})
				assert.NoError(t, err)
				assert.NoError(t, consumer.Pull(host.Pull{ID: id, Tickets: []host.Ticket{ticket}, Blocks: []int{block + 1}}))
				e := <-ended[i]
				assert.Equal(t, host.Event{Seq: e.Seq, ID: id, Op: "pull", Transport: "tcp", Bytes: blockBytes, Peers: []string{ticket.Address}, Times: e.Times}, e)
				assert.Equal(t, id, string(consumer.Arena()[(block+1)*blockBytes:][:2]))
			}
		})
	}
	all.Wait()
	assert.Equal(t, host.Live{}, consumer.Status().Live)
}

func TestEventsComeAgainUntilAcknowledgedAndOutliveTheHost(t *testing.T) {
	h := openHost(t, smallConfig(t))
	for _, id := range []string{"a", "b"} {
		_, err := h.Offer(host.Offer{ID: id, Blocks: []int{0}, Tokens: 1})
		require.NoError(t, err)
	}
	h.Cancel("a")
	for range 2 {
		events, err := h.Events(t.Context(), 0)
		require.NoError(t, err)
		require.Len(t, events, 1)
		assert.Equal(t, host.CodeCancelled, events[0].Code)
	}
	_, err := h.Events(t.Context(), 2)
	assert.ErrorIs(t, err, host.ErrInvalid)

	require.NoError(t, h.Close())
	_, err = h.Offer(host.Offer{ID: "c", Blocks: []int{0}, Tokens: 1})
	assert.ErrorIs(t, err, host.ErrShutdown)
	events, err := h.Events(t.Context(), 1)
	require.NoError(t, err)
	require.Len(t, events, 1)
	assert.Equal(t, host.CodeShutdown, events[0].Code)
	_, err = h.Events(t.Context(), 2)
	assert.ErrorIs(t, err, host.ErrShutdown)
}

func TestMalformedRequestsAreRefused(t *testing.T) {
	h := openHost(t, smallConfig(t))
	good := host.Ticket{Address: h.Status().Address, Key: strings.Repeat("a", 32)}
	with := func(change func(*host.Ticket)) []host.Ticket {
		ticket := good
		change(&ticket)
		return []host.Ticket{ticket}
	}
	for name, hold := range map[string]host.Hold{
		"no id":            {Tickets: []host.Ticket{good}},
		"long id":          {ID: strings.Repeat("x", 513), Tickets: []host.Ticket{good}},
		"no tickets":       {ID: "r"},
		"negative timeout": {ID: "r", Tickets: []host.Ticket{good}, Timeout: -1},
		"no port":          {ID: "r", Tickets: with(func(t *host.Ticket) { t.Address = "127.0.0.1" })},
		"no host":          {ID: "r", Tickets: with(func(t *host.Ticket) { t.Address = ":1" })},
		"control codes":    {ID: "r", Tickets: with(func(t *host.Ticket) { t.Address = "[::1%\x1b[2J]:1" })},
		"short key":        {ID: "r", Tickets: with(func(t *host.Ticket) { t.Key = "abc" })},
		"key not hex":      {ID: "r", Tickets: with(func(t *host.Ticket) { t.Key += "\xff" })},
		"odd incarnation":  {ID: "r", Tickets: with(func(t *host.Ticket) { t.Incarnation = "\xff" })},
	} {
		assert.ErrorIs(t, h.Hold(hold), host.ErrInvalid, name)
	}
	assert.Equal(t, host.Live{}, h.Status().Live)
}

func TestOnlyHostsWithTheSameSecretMeet(t *testing.T) {
	const secret = "0123456789abcdef-one"
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte("\uFEFF"+secret+"\r\n"), 0o600))
	cfg := smallConfig(t)
	cfg.SecretFile = file
	address := openHost(t, cfg).Status().Address

	for theirs, ok := range map[string]bool{secret: true, "0123456789abcdef-two": false, "": false} {
		cfg := smallConfig(t)
		cfg.Secret = theirs
		transport, err := openHost(t, cfg).Probe(t.Context(), address)
		if ok {
			assert.NoError(t, err)
			assert.Equal(t, "tcp", transport)
		} else {
			var probe *host.ProbeError
			require.ErrorAs(t, err, &probe)
			assert.Equal(t, host.CodeUnauthorized, probe.Code)
		}
	}

	// A consumer checks the producer, but a stranger would not: the producer must check too.
	stranger, err := tls.Dial("tcp", address, &tls.Config{InsecureSkipVerify: true})
	require.NoError(t, err)
	defer stranger.Close()
	require.NoError(t, stranger.SetDeadline(time.Now().Add(waitTimeout)))
	got, err := io.ReadAll(stranger)
	assert.Empty(t, got)
	assert.ErrorContains(t, err, "certificate")
}

func TestATicketOutsideTheAllowedNetworksIsNeverDialed(t *testing.T) {
	bait, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer bait.Close()
	cfg := smallConfig(t)
	cfg.AllowedNetworks = []string{"127.0.1.0/24"}
	h := openHost(t, cfg)

	require.NoError(t, h.Hold(host.Hold{ID: "r", Tickets: []host.Ticket{{Address: bait.Addr().String(), Key: strings.Repeat("a", 32)}}}))
	assert.Equal(t, host.CodeUnauthorized, nextEvent(t, h).Code)
	require.NoError(t, bait.SetDeadline(time.Now().Add(10*time.Millisecond)))
	_, err = bait.Accept()
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
}

func TestOpenReportsEveryProblemOfAConfig(t *testing.T) {
	cfg := smallConfig(t)
	cfg.Listen, cfg.Secret, cfg.Cache.DType = "0.0.0.0:0", "short", "int4"
	_, err := host.Open(t.Context(), cfg)
	_, isConfig := errors.AsType[*host.ConfigError](err)
	assert.True(t, isConfig)
	for _, want := range []string{"set advertise", "the least is 16", `cache.dtype is "int4"`} {
		assert.ErrorContains(t, err, want)
	}
}

func TestTheLastPullOfADrainStillGetsItsAnswer(t *testing.T) {
	consumer := openHost(t, smallConfig(t))
	for range 10 {
		cfg := smallConfig(t)
		cfg.Timeouts.Drain = waitTimeout
		producer := openHost(t, cfg)
		ticket, err := producer.Offer(host.Offer{ID: "r", Blocks: []int{0}, Tokens: 16})
		require.NoError(t, err)
		require.NoError(t, consumer.Pull(host.Pull{ID: "r", Tickets: []host.Ticket{ticket}, Blocks: []int{0}}))
		require.NoError(t, producer.Close())
		require.Empty(t, nextEvent(t, consumer).Cause)
	}
}

// A stuckLog takes no line until it is released, like a pipe that nobody reads.
type stuckLog chan struct{}

func (s stuckLog) Write(line []byte) (int, error) {
	<-s
	return len(line), nil
}

func TestALogThatBlocksDoesNotHoldUpARestart(t *testing.T) {
	stuck := make(stuckLog)
	t.Cleanup(func() { close(stuck) }) // after the host's Close, which must not need it
	cfg := smallConfig(t)
	cfg.Logger = hclog.New(&hclog.LoggerOptions{Output: stuck})
	h := openHost(t, cfg)

	// SIGQUIT makes a Go program print its stacks as it dies.
	require.NoError(t, syscall.Kill(h.Status().Transports[0].PID, syscall.SIGQUIT))
	require.Eventually(t, func() bool { return h.Status().Transports[0].Restarts == 1 }, waitTimeout/4, time.Millisecond)
}
