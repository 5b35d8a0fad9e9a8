package sdk

import (
	"fmt"
	"os"
	"syscall"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/plugin/pluginpb"
)

// A RegionKind says what sort of memory a region is.
type RegionKind int

// HostMemory is ordinary memory, mapped into the plugin. It is the only kind so far, and a plugin
// is never given a kind that its version of the SDK does not know.
const HostMemory RegionKind = 1

// A Region is a stretch of the engine's memory. It stays mapped for the plugin's whole life.
type Region struct {
	Kind RegionKind
	Data []byte
	// File is the memfd behind Data, sealed against resizing. The SDK owns it.
	File *os.File
}

// MapPeer maps all of a peer's [Region.File] read-only, aligned so that its huge pages are used.
// The mapping outlives the file, and lasts until unmap is called.
func MapPeer(file *os.File) (data []byte, unmap func() error, err error) {
	info, err := file.Stat()
	if err != nil {
		return nil, nil, err
	}
	m, err := arena.Map(file, int(info.Size()), false)
	if err != nil {
		return nil, nil, err
	}
	return m.Data, m.Unmap, nil
}

func mapRegions(described []*pluginpb.Region, descriptor func(named uint32) uintptr) ([]Region, error) {
	regions := make([]Region, len(described))
	for i, r := range described {
		if r.Kind != pluginpb.Region_KIND_HOST {
			return nil, fmt.Errorf("region %d is of kind %d, which this plugin's SDK does not know", i, r.Kind)
		}
		syscall.CloseOnExec(int(descriptor(r.Fd)))
		file := os.NewFile(descriptor(r.Fd), fmt.Sprintf("region %d", i))
		m, err := arena.Map(file, int(r.Size), true)
		if err != nil {
			return nil, fmt.Errorf("mapping region %d: %w", i, err)
		}
		regions[i] = Region{Kind: HostMemory, Data: m.Data, File: file}
	}
	return regions, nil
}

// newProbeRegion returns the region for Plugin.AnyRegion. It holds zeros, so a probe reveals no KV.
func newProbeRegion() (Region, error) {
	a, err := arena.NewNamed("kvhaul-probes", pluginpb.ProbeBytes)
	if err != nil {
		return Region{}, fmt.Errorf("making the region for probes: %w", err)
	}
	return Region{Kind: HostMemory, Data: a.Data, File: a.File}, nil
}

func sizes(regions []Region) []int {
	s := make([]int, len(regions))
	for i, r := range regions {
		s[i] = len(r.Data)
	}
	return s
}
