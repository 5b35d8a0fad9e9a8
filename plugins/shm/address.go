package shm

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/kvhaul/kvhaul/sdk/gate"
)

const (
	// version is that of the address and of the grant.
	version = 1

	socketPrefix = "@kvhaul-shm-"
	maxAddress   = 4096
)

// An address is sent as JSON, so that fields can be added within a version.
type address struct {
	Version int `json:"version"`
	location
	Socket string `json:"socket"`
	Key    []byte `json:"key"`
}

func parseAddress(data []byte) (a address, err error) {
	switch {
	case len(data) > maxAddress || json.Unmarshal(data, &a) != nil:
		return a, errors.New("its address is not the shm plugin's")
	case a.Version != version:
		return a, fmt.Errorf("it speaks version %d of the shm protocol, and this plugin version %d", a.Version, version)
	case !strings.HasPrefix(a.Socket, socketPrefix) || len(a.Key) != len(gate.Key{}):
		return a, errors.New("its address lacks a socket or a key")
	}
	return a, nil
}

// A location is the machine and network namespace in which an abstract socket's name is valid.
// A field is empty if /proc does not tell.
type location struct {
	Boot  string `json:"boot_id"`
	Netns string `json:"netns"`
}

func localLocation() location {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	netns, _ := os.Readlink("/proc/self/ns/net")
	return location{Boot: strings.TrimSpace(string(boot)), Netns: netns}
}

// reaches returns an error if the locations are known to differ. A refused connection cannot tell
// that, because a local peer that has just restarted refuses too.
func (p location) reaches(peer location) error {
	differ := func(a, b string) bool { return a != "" && b != "" && a != b }
	switch {
	case differ(p.Boot, peer.Boot):
		return errors.New("it is on another machine")
	case differ(p.Netns, peer.Netns):
		return errors.New("it is in another network namespace")
	}
	return nil
}
