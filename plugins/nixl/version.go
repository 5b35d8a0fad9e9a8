package nixl

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// knownVersions are those whose C API the binding has been compared with. Its signatures change
// between versions under the same names, which no loader notices.
var knownVersions = []string{"1.4", "1.5"}

// NIXL has no call that gives its version, but logs it at its start, from these two constants.
var versionText = regexp.MustCompile(`NIXL version: \x00*((\d+\.\d+)\.[\w.+-]+)`)

// checkVersion returns the version of the NIXL whose C API is in file, or "" if it does not show.
func checkVersion(file string) (version string, err error) {
	for _, path := range []string{filepath.Join(filepath.Dir(file), "libnixl_common.so"), file} {
		data, _ := os.ReadFile(path) // a build may have no such file
		if m := versionText.FindSubmatch(data); m != nil {
			if !slices.Contains(knownVersions, string(m[2])) {
				err = fmt.Errorf("the NIXL at %s is %s, and this plugin knows the C API of %s only. Install one of those, "+
					"or set the option any_version and run kvhaul conform", file, m[1], strings.Join(knownVersions, " and "))
			}
			return string(m[1]), err
		}
	}
	return "", nil
}
