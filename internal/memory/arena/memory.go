package arena

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"strconv"
	"strings"
)

// Size prints as a number of bytes for people.
type Size int

func (s Size) String() string {
	if s < 1<<10 {
		return fmt.Sprintf("%d B", int(s))
	}
	units := []string{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"}
	v := float64(s) / 1024
	for ; v >= 1024; v /= 1024 {
		units = units[1:]
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", v), ".0") + " " + units[0]
}

// fits returns an error unless there is room for the rest of an arena that has taken some already.
func fits(size, taken int, available func() (int, string)) error {
	if free, where := available(); size-taken > free {
		free += taken
		return fmt.Errorf("the arena needs %s (%d bytes), but %s has %s (%d bytes) available: lower cache.blocks or add memory",
			Size(size), size, where, Size(free), free)
	}
	return nil
}

// Available returns how much more memory this process can take, and names what sets that bound.
func Available() (bytes int, where string) { return available(os.DirFS("/")) }

func available(root fs.FS) (bytes int, where string) {
	bytes, where = math.MaxInt, "this machine"
	if kib, ok := number(root, "proc/meminfo", "MemAvailable:"); ok {
		bytes = kib << 10
	}
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without it there is no limit to find
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		files, ok := cgroupFiles[fields[1]]
		if !ok {
			continue
		}
		// Any ancestor may hold the limit. In a container the mount's top is the group itself.
		for group := path.Clean("/" + fields[2]); ; group = path.Dir(group) {
			if free, ok := files.free(root, group); ok && free < bytes {
				bytes, where = free, "the memory limit of cgroup "+group
			}
			if group == "/" {
				break
			}
		}
	}
	return bytes, where
}

type cgroup struct{ mount, limit, usage, statPrefix string }

// cgroupFiles is keyed by the controller's name in /proc/self/cgroup, which version 2 leaves empty.
var cgroupFiles = map[string]cgroup{
	"":       {"sys/fs/cgroup", "memory.max", "memory.current", ""},
	"memory": {"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
}

func (c cgroup) free(root fs.FS, group string) (int, bool) {
	dir := path.Join(c.mount, group)
	limit, ok := number(root, path.Join(dir, c.limit), "")
	if !ok {
		return 0, false
	}
	used, _ := number(root, path.Join(dir, c.usage), "")
	// The kernel drops cached files before it kills.
	for _, key := range []string{"active_file ", "inactive_file "} {
		cached, _ := number(root, path.Join(dir, "memory.stat"), c.statPrefix+key)
		used -= cached
	}
	return max(limit-max(used, 0), 0), true
}

// number returns the number after prefix, on the first line of a file that starts with it.
func number(root fs.FS, name, prefix string) (int, bool) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return 0, false
	}
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.Atoi(word)
			return n, err == nil
		}
	}
	return 0, false
}
