package stream

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/kvhaul/kvhaul/sdk"
	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	sliceBytes = 2 << 20
	maxStreams = 64
)

type options struct {
	Streams         int           `option:"streams"`
	Port            sdk.Port      `option:"port"`
	AdvertisePort   sdk.Port      `option:"advertise_port"`
	Interfaces      []string      `option:"interfaces"`
	Timeout         time.Duration `option:"timeout"`
	ZeroCopy        bool          `option:"zero_copy"`
	Encrypt         bool          `option:"encrypt"`
	EncryptLoopback bool          `option:"encrypt_loopback"`
}

func decodeOptions(given *sdk.Options, own any) (options, error) {
	o := options{Timeout: 10 * time.Second, ZeroCopy: true, Encrypt: true}
	into := []any{&o}
	if own != nil {
		into = append(into, own)
	}
	if err := given.Decode(into[0], into[1:]...); err != nil {
		return o, err
	}
	if n := max(len(o.Interfaces), 1); o.Streams == 0 {
		// Two streams for each core, so that one has data while the other waits for its answer.
		// That is rounded up, so that every interface has as many.
		o.Streams = (min(2*runtime.GOMAXPROCS(0), 8) + n - 1) / n * n
	}
	switch {
	case o.Streams < 1 || o.Streams > maxStreams:
		return o, fmt.Errorf("option streams is %d, and must be from 1 to %d", o.Streams, maxStreams)
	case o.Port < 0 || o.Port > 65535:
		return o, fmt.Errorf("option port is %d, and must be from 0 to 65535", o.Port)
	case o.AdvertisePort < 0 || o.AdvertisePort > 65535:
		return o, fmt.Errorf("option advertise_port is %d, and must be from 0 to 65535", o.AdvertisePort)
	case o.AdvertisePort != 0 && o.Port == 0:
		return o, errors.New("option advertise_port needs the option port, to which it is forwarded")
	case len(o.Interfaces) > maxEndpoints:
		return o, fmt.Errorf("option interfaces lists %d, and at most %d can be used", len(o.Interfaces), maxEndpoints)
	case o.EncryptLoopback && !o.Encrypt:
		return o, errors.New("option encrypt_loopback is true, and encrypt is false: set only one of them")
	case o.Timeout <= 0:
		return o, fmt.Errorf("option timeout is %s, and must be positive", o.Timeout)
	}
	return o, nil
}

type transport struct {
	options
	name    string
	network Network
	regions []sdk.Region
	address address
	servers []*gate.Server
	pipes   pipes
	log     hclog.Logger
	pool    *gate.Pool
	probes  chan struct{} // a semaphore, so that dead addresses cannot use up the descriptors
	down    sync.Map      // the *endpoint of each peer's address that fails its probes
	damaged atomic.Uint64 // records

	mayLendPages bool // its streams are plain sockets
}

func open(name string, network Network, env sdk.Env) (sdk.Transport, error) {
	o, err := decodeOptions(env.Options, network.Options)
	if err != nil {
		return nil, err
	}
	key := gate.NewKey()
	t := &transport{options: o, name: name, network: network, regions: env.Regions}
	t.address = address{Version: version, Network: network.Version, Key: key[:]}
	t.log = cmp.Or(env.Logger, hclog.NewNullLogger())
	t.pool = gate.NewPool(t.log.Warn)
	t.probes = make(chan struct{}, min(t.pool.Limit()/8+1, maxProbes))
	if o.ZeroCopy {
		if t.pipes, err = newPipes(t.pool.Limit()); err != nil {
			t.log.Info("sending will copy, which takes more CPU", "reason", err)
		}
	}
	if len(o.Interfaces) == 0 {
		if err := t.listen(env.BindHost, env.AdvertiseHost); err != nil {
			return nil, err
		}
	}
	for _, name := range o.Interfaces {
		ip, err := interfaceIP(name)
		if err == nil {
			err = t.listen(ip, ip)
		}
		if err != nil {
			return nil, errors.Join(fmt.Errorf("option interfaces: %w", err), t.Close())
		}
		// Do not warn of what the host's own address has too, such as loopback.
		if why := caveat(ip); why != "" && why != caveat(env.BindHost) {
			t.log.Warn("option interfaces has " + ip + ", which " + why)
		}
	}
	return t, nil
}

func (t *transport) listen(bind, advertise string) error {
	l, err := t.network.Listen(net.JoinHostPort(bind, strconv.Itoa(int(t.Port))))
	if err != nil {
		return err
	}
	_, port, err := net.SplitHostPort(l.Addr().String())
	if err != nil {
		return errors.Join(fmt.Errorf("the listener's address has no port: %w", err), l.Close())
	}
	if t.AdvertisePort != 0 {
		port = strconv.Itoa(int(t.AdvertisePort))
	}
	if plain, isPlain := l.(*net.TCPListener); isPlain {
		t.mayLendPages = true
		if ipOf(l.Addr()).IsLoopback() {
			useReno(plain)
		}
	}
	t.address.Endpoints = append(t.address.Endpoints, net.JoinHostPort(advertise, port))
	t.servers = append(t.servers, t.pool.ServeFunc(l, t.accept, t.serve))
	return nil
}

func (t *transport) Address() []byte {
	data, _ := json.Marshal(t.address) // strings and numbers cannot fail
	return data
}

func (t *transport) Limits() sdk.Limits {
	return sdk.Limits{SliceBytes: sliceBytes, Parallel: t.Streams}
}

func (t *transport) Describe() string {
	sends := "copying sends"
	if t.pipes != nil && t.mayLendPages && !t.EncryptLoopback {
		sends = "zero-copy sends in the clear"
	}
	encrypted := "encrypted beyond loopback"
	if t.EncryptLoopback {
		encrypted = "encrypted"
	} else if !t.Encrypt {
		encrypted = "encrypted only if the peer asks"
	}
	// What is wrong comes first, since a long line is cut short.
	parts := []string{
		t.pool.Describe(), t.describeDown(),
		"listens on " + strings.Join(t.address.Endpoints, " and "),
		fmt.Sprintf("%d streams to each peer, %s", t.Streams, sends),
		encrypted,
	}
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "; ")
}

func (t *transport) Counters() map[string]uint64 {
	return map[string]uint64{"damaged_records": t.damaged.Load()}
}

func (t *transport) Close() (err error) {
	for _, s := range t.servers {
		err = errors.Join(err, s.Close())
	}
	return err
}
