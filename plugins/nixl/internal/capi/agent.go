package capi

import (
	"bytes"
	"errors"
	"structs"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// Values of the C API's enums.
const (
	memDRAM      = 0
	opRead       = 0
	threadSyncRW = 2
)

// agentConfig is nixl_capi_agent_config_t.
type agentConfig struct {
	_                structs.HostLayout
	progressThread   bool
	listenThread     bool
	listenPort       int32
	threadSync       int32
	workers          uint32
	progressDelayUS  uint64
	listenDelayUS    uint64
	captureTelemetry bool
}

// Span is a range of addresses, in this process or in a peer.
type Span struct {
	Addr, Len uint64
}

// SpanOf returns the addresses of b, which must not be in Go's heap.
func SpanOf(b []byte) Span {
	return Span{Addr: uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))), Len: uint64(len(b))}
}

// Agent is a NIXL agent. Its methods but Close may run concurrently.
type Agent struct {
	lib    *Library
	handle uintptr
}

// NoThread, as an agent's idle time, leaves out its progress thread. Such an
// agent can only read, and moves only within calls on it or on its transfers.
const NoThread time.Duration = -1

// NewAgent creates an agent with a progress thread, which serves peers' reads
// where no hardware does. With nothing to do, that thread sleeps for up to idle
// at a time; with an idle of zero it spins.
func (l *Library) NewAgent(name string, idle time.Duration) (*Agent, error) {
	config := agentConfig{workers: 1, threadSync: threadSyncRW}
	if idle != NoThread {
		config.progressThread = true
		config.progressDelayUS = uint64(idle.Microseconds())
	}
	return l.newAgent(name, config)
}

// NewBareAgent creates the fastest agent that NIXL has, to measure against: it
// has no progress thread and no locks, so its methods must not run concurrently.
func (l *Library) NewBareAgent(name string) (*Agent, error) {
	return l.newAgent(name, agentConfig{workers: 1})
}

func (l *Library) newAgent(name string, config agentConfig) (*Agent, error) {
	a := &Agent{lib: l}
	err := l.createAgent.call(uintptr(cString(name)), uintptr(unsafe.Pointer(&config)), uintptr(unsafe.Pointer(&a.handle)))
	if err != nil {
		return nil, err
	}
	return a, nil
}

// Close destroys the agent with its backends and registrations.
func (a *Agent) Close() error {
	return a.lib.destroyAgent.call(a.handle)
}

// Progress does what a progress thread would. NIXL's only call for that with no
// transfer at hand is the one that collects notifications, which are dropped.
func (a *Agent) Progress() error {
	var notifs uintptr
	if err := a.lib.createNotifs.call(uintptr(unsafe.Pointer(&notifs))); err != nil {
		return err
	}
	defer a.lib.destroyNotifs.release(notifs)
	return a.lib.getNotifs.call(a.handle, notifs, 0)
}

// Backends lists the backends that this install of NIXL has.
func (a *Agent) Backends() ([]string, error) {
	var list, size uintptr
	if err := a.lib.availablePlugins.call(a.handle, uintptr(unsafe.Pointer(&list))); err != nil {
		return nil, err
	}
	defer a.lib.destroyStrings.release(list)
	if err := a.lib.stringsSize.call(list, uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	names := make([]string, size)
	for i := range size {
		var name *byte
		if err := a.lib.stringsGet.call(list, i, uintptr(unsafe.Pointer(&name))); err != nil {
			return nil, err
		}
		names[i] = unix.BytePtrToString(name)
	}
	return names, nil
}

// StartBackend starts the named backend, which lives as long as the agent.
func (a *Agent) StartBackend(name string, params map[string]string) error {
	var list, backend uintptr
	if err := a.lib.createParams.call(uintptr(unsafe.Pointer(&list))); err != nil {
		return err
	}
	defer a.lib.destroyParams.release(list)
	for key, value := range params {
		if err := a.lib.addParam.call(list, uintptr(cString(key)), uintptr(cString(value))); err != nil {
			return err
		}
	}
	if err := a.lib.createBackend.call(a.handle, uintptr(cString(name)), list, uintptr(unsafe.Pointer(&backend))); err != nil {
		return err
	}
	a.lib.destroyBackend.release(backend) // only the handle
	return nil
}

// Register makes host memory a source and a destination of transfers. It must
// stay mapped until the agent is closed.
func (a *Agent) Register(spans ...Span) error {
	var list uintptr
	if err := a.lib.createRegList.call(memDRAM, uintptr(unsafe.Pointer(&list))); err != nil {
		return err
	}
	defer a.lib.destroyRegList.release(list)
	for _, s := range spans {
		if err := a.lib.addRegDesc.call(list, uintptr(s.Addr), uintptr(s.Len), 0, 0, 0); err != nil {
			return err
		}
	}
	return a.lib.registerMem.call(a.handle, list, 0)
}

// Metadata returns what a peer needs to read the memory registered so far.
func (a *Agent) Metadata() ([]byte, error) {
	var data *byte
	var size uintptr
	if err := a.lib.localMD.call(a.handle, uintptr(unsafe.Pointer(&data)), uintptr(unsafe.Pointer(&size))); err != nil {
		return nil, err
	}
	defer purego.SyscallN(a.lib.free, uintptr(unsafe.Pointer(data)))
	return bytes.Clone(unsafe.Slice(data, size)), nil
}

// AddPeer loads a peer's metadata and returns the peer's name. UCX trusts the
// bytes, so damaged ones can crash the process.
func (a *Agent) AddPeer(metadata []byte) (string, error) {
	if len(metadata) == 0 {
		return "", errors.New("the metadata is empty")
	}
	var name *byte
	err := a.lib.loadRemoteMD.call(a.handle, uintptr(unsafe.Pointer(&metadata[0])), uintptr(len(metadata)), uintptr(unsafe.Pointer(&name)))
	if err != nil {
		return "", err
	}
	defer purego.SyscallN(a.lib.free, uintptr(unsafe.Pointer(name)))
	return unix.BytePtrToString(name), nil
}

// HasPeer reports whether the peer's metadata is loaded. NIXL unloads it when a
// transfer finds the peer disconnected, which is the only sign that the C API
// gives of that.
func (a *Agent) HasPeer(name string) bool {
	return a.lib.checkMD.call(a.handle, uintptr(cString(name)), 0) == nil
}

// RemovePeer unloads the peer's metadata, if it is loaded.
func (a *Agent) RemovePeer(name string) {
	_ = a.lib.invalidateMD.call(a.handle, uintptr(cString(name)))
}

// release calls a function that frees something, and fails only for a handle
// that was never valid.
func (f function) release(handles ...uintptr) {
	_ = f.call(handles...)
}
