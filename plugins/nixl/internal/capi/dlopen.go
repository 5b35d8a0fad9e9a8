package capi

import (
	"debug/elf"
	"path/filepath"
	"strings"
	"structs"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

// maxDepth bounds a chain of libraries that need each other.
const maxDepth = 4

// dlopen loads a library, if need be after those that it needs from its own
// folder. NIXL built from source installs libnixl_capi.so beside libnixl.so,
// but with a search path that leaves that folder out.
func dlopen(path string, depth int) (uintptr, error) {
	const mode = purego.RTLD_NOW | purego.RTLD_LOCAL
	handle, err := purego.Dlopen(path, mode)
	if err == nil || depth == 0 || !strings.Contains(path, "/") {
		return handle, err
	}
	file, unreadable := elf.Open(path)
	if unreadable != nil {
		return 0, err
	}
	defer file.Close()
	needed, _ := file.ImportedLibraries()
	for _, name := range needed {
		_, _ = dlopen(filepath.Dir(path)+"/"+name, depth-1) // most are elsewhere, and the next try names what is missing
	}
	return purego.Dlopen(path, mode)
}

// fileOf returns the path of the library that has the symbol at addr.
func fileOf(addr uintptr) (string, error) {
	dladdr, err := purego.Dlsym(purego.RTLD_DEFAULT, "dladdr")
	if err != nil {
		return "", err
	}
	var info struct { // a Dl_info
		_    structs.HostLayout
		file *byte
		_    [3]uintptr
	}
	purego.SyscallN(dladdr, addr, uintptr(unsafe.Pointer(&info)))
	return unix.BytePtrToString(info.file), nil
}
