package arena

import (
	"fmt"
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

// fits returns an error unless there is room for the rest of an arena that has taken some already, and for
// what is needed beside it.
func fits(size, taken, beside int, available func() (int, string)) error {
	free, where := available()
	if size-taken <= free-beside {
		return nil
	}
	more := ""
	if free += taken; beside > 0 {
		more = fmt.Sprintf(", and the host and its plugins %s more", Size(beside))
	}
	return fmt.Errorf("the arena needs %s (%d bytes)%s, but %s has %s (%d bytes) available: lower cache.blocks or add memory",
		Size(size), size, more, where, Size(free), free)
}
