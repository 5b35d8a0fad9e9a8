package quota

import (
	"math"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
)

func TestMemoryTakesTheTightestLimit(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		bytes int
		where string
	}{
		"no cgroup": {nil, 1000 << 10, "this machine"},
		"no limit": {map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max\n",
		}, 1000 << 10, "this machine"},
		"version 2, set on a parent": {map[string]string{
			"proc/self/cgroup":                 "0::/pod/app\n",
			"sys/fs/cgroup/pod/app/memory.max": "max\n",
			"sys/fs/cgroup/pod/memory.max":     "9000\n",
			"sys/fs/cgroup/pod/memory.current": "5000\n",
			"sys/fs/cgroup/pod/memory.stat":    "anon 2000\ninactive_file 2000\nactive_file 1000\n",
		}, 7000, "cgroup /pod"},
		"version 1, in a container": {map[string]string{
			"proc/self/cgroup":                           "5:cpu:/\n4:memory:/docker/abc\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "1000\n",
		}, 8000, "cgroup /"},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal:  2000 kB\nMemAvailable:   1000 kB\n")}}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		bytes, where := memory(root)
		assert.Equal(t, c.bytes, bytes, name)
		assert.Contains(t, where, c.where, name)
	}
}

func TestTasksTakesTheTightestLimit(t *testing.T) {
	root := fstest.MapFS{}
	for path, text := range map[string]string{
		"proc/loadavg":  "0.1 0.2 0.3 1/40 77\n",
		"proc/1/status": "Uid:\t0\t0\t0\t0\nThreads:\t30\n",
		"proc/7/status": "Uid:\t1000\t0\t0\t0\nThreads:\t6\n",
		"proc/9/status": "Uid:\t1000\t1000\t1000\t1000\nThreads:\t4\n",

		"sys/fs/cgroup/pod/app/pids.max":  "max\n",
		"sys/fs/cgroup/pod/pids.max":      "100\n",
		"sys/fs/cgroup/pod/pids.current":  "80\n",
		"sys/fs/cgroup/pids/pids.max":     "50\n",
		"sys/fs/cgroup/pids/pids.current": "46\n",
	} {
		root[path] = &fstest.MapFile{Data: []byte(text)}
	}
	for _, c := range []struct {
		groups           string
		userLimit, spare int
		where            string
	}{
		{"0::/pod/app\n", math.MaxInt, 20, "pids.max of cgroup /pod"},
		{"3:pids:/docker/abc\n", math.MaxInt, 4, "pids.max of cgroup /"},
		{"0::/pod/app\n", 25, 15, "ulimit -u"},
	} {
		root["proc/self/cgroup"] = &fstest.MapFile{Data: []byte(c.groups)}
		spare, where := tasks(root, 1000, c.userLimit)
		assert.Equal(t, c.spare, spare, c)
		assert.Contains(t, where, c.where, c)
	}
}
