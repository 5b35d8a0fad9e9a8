package nixl

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/capi"
)

const (
	libraryName = "libnixl_capi.so"
	howToGetIt  = "Install NIXL 1.4 or 1.5 (pip install nixl, or build https://github.com/ai-dynamo/nixl), " +
		"or set the option library to the path of its " + libraryName
)

// packagesVariable lists the folders from which the Python that started our host imports.
const packagesVariable = "KVHAUL_PYTHON_PATH"

var globSpecial = regexp.MustCompile(`[*?[\\]`)

// loadLibrary loads the library that the operator named, as a file or as its
// folder. With none named it takes the first that loads from the usual places.
// A named one has no fallback: a typing error must not pick another NIXL.
func loadLibrary(named string) (*capi.Library, error) {
	if named == "" {
		return search(usualFolders(os.Getenv))
	}
	if info, err := os.Stat(named); err == nil && info.IsDir() {
		named = filepath.Join(named, libraryName)
	}
	lib, err := capi.Load(named)
	if err != nil {
		return nil, fmt.Errorf("cannot load NIXL from the option library: %s. %s", loadFailure(named, err), howToGetIt)
	}
	return lib, nil
}

// search tries the loader's path, then the folders that match the patterns.
func search(patterns []string) (*capi.Library, error) {
	candidates := []string{libraryName}
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(filepath.Join(pattern, libraryName)) // a bad pattern matches nothing
		candidates = append(candidates, matches...)
	}
	var failures []string
	for _, path := range candidates {
		lib, err := capi.Load(path)
		if err == nil {
			return lib, nil
		}
		failures = append(failures, loadFailure(path, err))
	}
	return nil, fmt.Errorf("cannot load NIXL: %s. %s. Looked on the loader's path and in %s",
		strings.Join(failures, "; "), howToGetIt, strings.Join(patterns, ", "))
}

// loadFailure names path once, whether or not the loader's message does.
func loadFailure(path string, err error) string {
	return path + ": " + strings.TrimPrefix(err.Error(), path+": ")
}

// usualFolders returns patterns for the folders that NIXL installs itself in,
// and for those in which its Python wheels keep their libraries.
func usualFolders(getenv func(string) string) []string {
	triplet := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH] + "-linux-gnu"
	var folders []string
	for _, prefix := range []string{getenv("NIXL_PREFIX"), "/opt/nvidia/nvda_nixl", "/usr/local/nixl"} {
		if prefix != "" {
			folders = append(folders, filepath.Join(prefix, "lib", triplet), filepath.Join(prefix, "lib*"))
		}
	}
	for _, packages := range filepath.SplitList(getenv(packagesVariable)) {
		folders = append(folders, filepath.Join(globSpecial.ReplaceAllString(packages, `\$0`), ".nixl*.libs"))
	}
	pythons := []string{getenv("VIRTUAL_ENV"), getenv("CONDA_PREFIX")}
	if home := getenv("HOME"); home != "" {
		pythons = append(pythons, filepath.Join(home, ".local"))
	}
	for _, prefix := range append(pythons, "/usr/local", "/usr") {
		if prefix != "" {
			folders = append(folders, filepath.Join(prefix, "lib*/python3*/*-packages/.nixl*.libs"))
		}
	}
	return slices.Compact(folders)
}
