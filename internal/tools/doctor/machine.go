package doctor

import (
	"cmp"
	"math"

	"golang.org/x/sys/unix"

	"github.com/kvhaul/kvhaul/internal/memory/arena"
	"github.com/kvhaul/kvhaul/internal/memory/quota"
)

const (
	// headroom is for the host and its plugins, beside the arena.
	headroom = 256 << 20
	// wantDescriptors is for a plugin with several connections to each of the most peers allowed.
	wantDescriptors = 16384
)

func (d checker) memory() Check {
	need := d.config.Cache.Bytes()
	free, where := quota.Memory()
	if d.running != nil {
		free += min(d.running.ArenaBytes, math.MaxInt-free)
	}
	blocks := d.config.Cache.Blocks
	for _, g := range d.config.Cache.Groups {
		blocks += g.Blocks
	}
	check := memory(need, d.config.Cache.Blocks, free, where)
	if beside := quota.MemoryBeside(blocks, len(d.config.Transports)); d.running == nil && need <= free && need > free-beside {
		check = finding(Fail, "%s, but they need %s", check.Detail, arena.Size(beside)).withFix("%s", cmp.Or(check.Fix, "add memory"))
	}
	return check
}

func memory(need, blocks, free int, where string) Check {
	check := finding(Pass, "the arena needs %s, and %s has %s available", arena.Size(need), where, arena.Size(free))
	switch {
	case need > free:
		check.Status = Fail
	case need > free-headroom:
		check.Status, check.Detail = Warn, check.Detail+", which leaves little for the host and its plugins"
	default:
		return check
	}
	if blocks == 0 {
		return check.withFix("lower the groups' blocks, or add memory")
	}
	if fit := (free - headroom) / (need / blocks); fit > 0 {
		return check.withFix("lower cache.blocks to %d, or add memory", fit)
	}
	return check.withFix("add memory")
}

func (d checker) hugePages() Check {
	if size := d.config.Cache.Bytes(); size < arena.HugePage {
		return finding(Skip, "an arena of %s is smaller than one, which has %s", arena.Size(size), arena.Size(arena.HugePage))
	}
	sample, err := arena.New(arena.HugePage)
	if err != nil {
		return finding(Fail, "%v", err).withFix("free some memory, and allow memfd_create if a seccomp profile forbids it")
	}
	defer sample.Close()
	why := ""
	if sample.HugeErr != nil {
		why = sample.HugeErr.Error()
	} else if d.running != nil {
		why = d.running.HugePagesDetail
	}
	if why != "" {
		return finding(Warn, "small pages make a restarted plugin's first pulls slow: %s", why).withFix(
			"use Linux 6.1 or later, with /sys/kernel/mm/transparent_hugepage/shmem_enabled not set to deny, and start before memory is fragmented")
	}
	return finding(Pass, "an arena gets them")
}

func (d checker) tasks() Check {
	if d.running != nil {
		return finding(Skip, "the sidecar is running, and checked this at its start")
	}
	if err := quota.CheckTasks(len(d.config.Transports)); err != nil {
		return finding(Fail, "%v", err).withFix("raise `ulimit -u`, systemd's TasksMax, or the container's limit on pids")
	}
	return finding(Pass, "there is room for %d threads in the host and in each plugin", quota.TasksPerProcess())
}

func descriptors() Check {
	// The hard limit is what counts: a Go program raises its soft limit to it.
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return finding(Skip, "the limit cannot be read: %v", err)
	}
	if limit.Max < wantDescriptors {
		return finding(Warn, "the limit is %d, which many peers would exhaust", limit.Max).withFix(
			"raise it to %d or more, with `ulimit -n` or systemd's LimitNOFILE", wantDescriptors)
	}
	return finding(Pass, "the limit is %d", limit.Max)
}

// lockable returns how many bytes this process may lock in memory.
func lockable() int {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	if err == nil && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 {
		return math.MaxInt
	}
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) // a limit that cannot be read counts as 0
	return int(min(limit.Cur, math.MaxInt))
}

// memlock takes the number of RDMA devices with which the arena is registered.
func memlock(limit, need, devices int) Check {
	allowed := "the limit is " + arena.Size(limit).String()
	if limit == math.MaxInt {
		allowed = "there is no limit"
	}
	switch {
	case devices == 0:
		return finding(Skip, "%s; only RDMA locks memory", allowed)
	case limit < 2*need*devices:
		return finding(Fail, "%s, and nixl locks %s: the whole arena twice for each RDMA device, of which it uses %d", allowed, arena.Size(2*need*devices), devices).withFix(
			"use `ulimit -l unlimited`, systemd's LimitMEMLOCK=infinity, or the capability IPC_LOCK in a container")
	}
	return finding(Pass, "%s", allowed)
}
