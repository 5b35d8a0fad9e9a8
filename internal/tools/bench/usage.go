package bench

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strings"
	"time"

	promfs "github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/plugin/procfs"
)

// Usage is the resources that one side and its plugins have used.
type Usage struct {
	CPU time.Duration
	// PluginBytes is the resident memory of the largest plugin, page tables included and arenas not.
	PluginBytes int
}

func (h engineSet) usage() Usage {
	var plugins []int
	var u Usage
	for _, r := range h.ranks() {
		if pid := r.plugin().PID; pid != 0 {
			plugins = append(plugins, pid)
			status := procfs.Status(pid)
			u.PluginBytes = max(u.PluginBytes, int(status.RssAnon+status.RssFile+status.VmPTE))
		}
	}
	for _, pid := range append(plugins, os.Getpid()) {
		u.CPU += cpuTime(pid)
	}
	return u
}

// cpuTime reads the clock of clock_getcpuclockid(3), which is far finer than the ticks in /proc.
func cpuTime(pid int) time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(^int32(pid)<<3|2, &t) // a plugin that has just died fails its pulls
	return time.Duration(t.Nano())
}

// A Machine describes where a benchmark ran.
type Machine struct {
	CPU      string `json:"cpu"`
	Cores    int    `json:"cores"`
	Kernel   string `json:"kernel"`
	Platform string `json:"platform"`
	Go       string `json:"go"`
}

// ThisMachine describes the machine that it is called on.
func ThisMachine() Machine {
	m := Machine{Cores: runtime.GOMAXPROCS(0), Platform: runtime.GOOS + "/" + runtime.GOARCH, Go: runtime.Version()}
	var name unix.Utsname
	_ = unix.Uname(&name) // a field that cannot be read stays empty, here and below
	m.Kernel, _, _ = strings.Cut(unix.ByteSliceToString(name.Release[:]), "-")
	fs, _ := promfs.NewDefaultFS()
	if cpus, _ := fs.CPUInfo(); len(cpus) > 0 {
		m.CPU = strings.TrimSpace(cpus[0].ModelName)
	}
	return m
}

// profile writes this process's CPU profile, if one is asked for, until stop is called.
func (l Local) profile(role, transport string) (stop func() error, err error) {
	if l.Profile == "" {
		return func() error { return nil }, nil
	}
	if err := os.MkdirAll(l.Profile, 0o755); err != nil {
		return nil, err
	}
	f, err := os.Create(filepath.Join(l.Profile, filepath.Base(transport)+"-"+role+".pprof"))
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return f.Close()
	}, nil
}
