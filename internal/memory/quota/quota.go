// Package quota finds out how much more memory and how many more tasks this process may take. A process that
// goes beyond either is killed with no word of why, so a host looks first.
package quota

import (
	"io/fs"
	"iter"
	"path"
	"strconv"
	"strings"
)

// cgroups yields each cgroup whose controller of that name may limit this process. Any ancestor may hold the
// limit. In a container the mount's top is the group itself.
func cgroups(root fs.FS, controller string) iter.Seq[cgroup] {
	return func(yield func(cgroup) bool) {
		groups, _ := fs.ReadFile(root, "proc/self/cgroup") // without it there is no limit to find
		for line := range strings.Lines(string(groups)) {
			fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if len(fields) != 3 || fields[1] != "" && fields[1] != controller { // version 2 names no controller
				continue
			}
			for name := path.Clean("/" + fields[2]); ; name = path.Dir(name) {
				if !yield(cgroup{name, path.Join("sys/fs/cgroup", fields[1], name), fields[1] != ""}) {
					return
				}
				if name == "/" {
					break
				}
			}
		}
	}
}

type cgroup struct {
	name, dir string
	version1  bool
}

// number returns the number after prefix, on the first line of a file that starts with it.
func number(root fs.FS, name, prefix string) (int, bool) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return 0, false
	}
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			n, err := strconv.Atoi(append(strings.Fields(rest), "")[0])
			return n, err == nil
		}
	}
	return 0, false
}
