package bench

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a half and its plugins have taken.
type Usage struct {
	CPU time.Duration
	// PluginBytes is the resident memory of the largest plugin, page tables included and arenas not.
	PluginBytes int
}

func (h half) usage() Usage {
	var plugins []int
	var u Usage
	for _, r := range h.ranks() {
		if pid := r.plugin().PID; pid != 0 {
			plugins = append(plugins, pid)
			u.PluginBytes = max(u.PluginBytes, residentBytes(pid))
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

func residentBytes(pid int) (bytes int) {
	for _, key := range []string{"RssAnon", "RssFile", "VmPTE"} {
		kib, _ := strconv.Atoi(strings.TrimSuffix(procField(fmt.Sprintf("/proc/%d/status", pid), key), " kB"))
		bytes += kib << 10
	}
	return bytes
}

// procField returns the value on a "key: value" line of a file, or nothing.
func procField(path, key string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if k, value, _ := strings.Cut(line, ":"); strings.TrimSpace(k) == key {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// A Machine is where a half ran.
type Machine struct {
	CPU      string `json:"cpu"`
	Cores    int    `json:"cores"`
	Kernel   string `json:"kernel"`
	Platform string `json:"platform"`
	Go       string `json:"go"`
}

// ThisMachine describes the machine that it is called on.
func ThisMachine() Machine {
	release, _ := os.ReadFile("/proc/sys/kernel/osrelease") // a description may have gaps
	kernel, _, _ := strings.Cut(strings.TrimSpace(string(release)), "-")
	return Machine{
		CPU: procField("/proc/cpuinfo", "model name"), Cores: runtime.GOMAXPROCS(0),
		Kernel: kernel, Platform: runtime.GOOS + "/" + runtime.GOARCH, Go: runtime.Version(),
	}
}

// profile writes this process's CPU profile, if one is asked for, until stop is called.
func (l Local) profile(half, transport string) (stop func() error, err error) {
	if l.Profile == "" {
		return func() error { return nil }, nil
	}
	if err := os.MkdirAll(l.Profile, 0o755); err != nil {
		return nil, err
	}
	f, err := os.Create(filepath.Join(l.Profile, filepath.Base(transport)+"-"+half+".pprof"))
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
