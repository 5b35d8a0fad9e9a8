package quota

import (
	"io/fs"
	"math"
	"os"
	"path"
)

// MemoryBeside returns the least that a host and its plugins need beside an arena of so many blocks.
func MemoryBeside(blocks, plugins int) int {
	const perProcess, perBlock = 16 << 20, 5
	return (1+plugins)*perProcess + blocks*perBlock
}

// Memory returns how many more bytes this process can take, and names what sets that bound.
func Memory() (bytes int, where string) { return memory(os.DirFS("/")) }

func memory(root fs.FS) (bytes int, where string) {
	bytes, where = math.MaxInt, "this machine"
	if kib, ok := number(root, "proc/meminfo", "MemAvailable:"); ok {
		bytes = kib << 10
	}
	for c := range cgroups(root, "memory") {
		if free, ok := c.freeMemory(root); ok && free < bytes {
			bytes, where = free, "the memory limit of cgroup "+c.name
		}
	}
	return bytes, where
}

func (c cgroup) freeMemory(root fs.FS) (int, bool) {
	limitFile, usageFile, statPrefix := "memory.max", "memory.current", ""
	if c.version1 {
		limitFile, usageFile, statPrefix = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
	}
	limit, ok := number(root, path.Join(c.dir, limitFile), "")
	if !ok {
		return 0, false
	}
	used, _ := number(root, path.Join(c.dir, usageFile), "")
	// The kernel drops cached files before it kills.
	for _, key := range []string{"active_file ", "inactive_file "} {
		cached, _ := number(root, path.Join(c.dir, "memory.stat"), statPrefix+key)
		used -= cached
	}
	return max(limit-max(used, 0), 0), true
}
