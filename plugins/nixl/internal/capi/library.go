// Package capi calls NIXL's C API, libnixl_capi.so, which it loads at run time
// so that nothing needs a C toolchain to build.
//
// It is a binding and holds no policy. All that is unsafe about calling C stays
// in this package; what is unsafe about NIXL itself is noted on the methods.
package capi

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"github.com/ebitengine/purego"
)

// ErrStub is the error of a library that has NIXL's symbols and no NIXL behind
// them. Calling one of them would abort the process.
var ErrStub = errors.New("it is a stub build of NIXL")

// Library is a loaded libnixl_capi.so. It is never unloaded, since UCX hooks
// the process's memory functions.
type Library struct {
	// Path is the file that was loaded.
	Path string

	free, fflush uintptr // the C library's

	createAgent, destroyAgent                       function
	availablePlugins, stringsSize, stringsGet       function
	destroyStrings                                  function
	createParams, addParam, destroyParams           function
	createBackend, destroyBackend                   function
	createRegList, addRegDesc, destroyRegList       function
	registerMem                                     function
	localMD, loadRemoteMD, checkMD, invalidateMD    function
	createList, addDesc, destroyList                function
	prepareList, releasePrepared                    function
	createRequest, makeRequest, post, requestStatus function
	releaseRequest, destroyRequest                  function
	createNotifs, getNotifs, destroyNotifs          function
}

// function is an entry point that returns a nixl_capi_status_t.
type function struct {
	name string
	addr uintptr
}

// Load loads the library at path, or lets the dynamic loader find it if path
// has no slash. UCX reads parts of its environment as it is loaded, so set that
// first.
func Load(path string) (*Library, error) {
	handle, err := dlopen(path, maxDepth)
	if err != nil {
		return nil, err
	}
	var missing []string
	lookUp := func(name string) uintptr {
		addr, err := purego.Dlsym(handle, name)
		if err != nil {
			missing = append(missing, name)
		}
		return addr
	}
	l := &Library{}
	isStub := lookUp("nixl_capi_is_stub")
	for _, s := range l.symbols() {
		s.function.name = "nixl_capi_" + s.name
		s.function.addr = lookUp(s.function.name)
	}
	if n := len(missing); n > 3 {
		return nil, fmt.Errorf("it lacks %s and %d more symbols", strings.Join(missing[:3], ", "), n-3)
	} else if n > 0 {
		return nil, fmt.Errorf("it lacks %s", strings.Join(missing, ", "))
	}
	if stub, _, _ := purego.SyscallN(isStub); byte(stub) != 0 {
		return nil, ErrStub
	}
	// The global scope has the free that matches NIXL's malloc, even where a
	// preloaded allocator has replaced the C library's.
	if l.free, err = purego.Dlsym(purego.RTLD_DEFAULT, "free"); err != nil {
		return nil, err
	}
	if l.fflush, err = purego.Dlsym(purego.RTLD_DEFAULT, "fflush"); err != nil {
		return nil, err
	}
	l.Path, err = fileOf(isStub)
	return l, err
}

type symbol struct {
	name     string
	function *function
}

func (l *Library) symbols() []symbol {
	return []symbol{
		{"create_configured_agent", &l.createAgent},
		{"destroy_agent", &l.destroyAgent},
		{"get_available_plugins", &l.availablePlugins},
		{"string_list_size", &l.stringsSize},
		{"string_list_get", &l.stringsGet},
		{"destroy_string_list", &l.destroyStrings},
		{"create_params", &l.createParams},
		{"params_add", &l.addParam},
		{"destroy_params", &l.destroyParams},
		{"create_backend", &l.createBackend},
		{"destroy_backend", &l.destroyBackend},
		{"create_reg_dlist", &l.createRegList},
		{"reg_dlist_add_desc", &l.addRegDesc},
		{"destroy_reg_dlist", &l.destroyRegList},
		{"register_mem", &l.registerMem},
		{"get_local_md", &l.localMD},
		{"load_remote_md", &l.loadRemoteMD},
		{"check_remote_md", &l.checkMD},
		{"invalidate_remote_md", &l.invalidateMD},
		{"create_xfer_dlist", &l.createList},
		{"xfer_dlist_add_desc", &l.addDesc},
		{"destroy_xfer_dlist", &l.destroyList},
		{"prep_xfer_dlist", &l.prepareList},
		{"release_xfer_dlist_handle", &l.releasePrepared},
		{"create_xfer_req", &l.createRequest},
		{"make_xfer_req", &l.makeRequest},
		{"post_xfer_req", &l.post},
		{"get_xfer_status", &l.requestStatus},
		{"release_xfer_req", &l.releaseRequest},
		{"destroy_xfer_req", &l.destroyRequest},
		{"create_notif_map", &l.createNotifs},
		{"get_notifs", &l.getNotifs},
		{"destroy_notif_map", &l.destroyNotifs},
	}
}

// FlushLogs writes out what C code holds in its stdio buffers.
func (l *Library) FlushLogs() {
	purego.SyscallN(l.fflush, 0)
}

// Values of nixl_capi_status_t.
const (
	statusInProgress   = 1
	statusInvalidParam = -1
	statusBackend      = -2
	statusNotFound     = -6 // from 1.5 on
)

// poll calls f, which may answer that its work is still in progress.
//
//go:uintptrescapes
func (f function) poll(args ...uintptr) (done bool, err error) {
	r, _, _ := purego.SyscallN(f.addr, args...)
	switch status := int32(r); {
	case status >= 0:
		return status != statusInProgress, nil
	case status == statusInvalidParam:
		return false, fmt.Errorf("%s: invalid parameter", f.name)
	case status == statusBackend:
		// The C API folds every error of the C++ one into this status.
		return false, fmt.Errorf("%s failed", f.name)
	case status == statusNotFound:
		return false, fmt.Errorf("%s: not found", f.name)
	default:
		return false, fmt.Errorf("%s failed with status %d", f.name, status)
	}
}

// call calls f. An argument that is a Go pointer must be converted to uintptr
// in the call itself, which keeps it alive and in place.
//
//go:uintptrescapes
func (f function) call(args ...uintptr) error {
	_, err := f.poll(args...)
	return err
}

// cString returns s with a terminator, in Go's memory.
func cString(s string) unsafe.Pointer {
	return unsafe.Pointer(unsafe.StringData(s + "\x00"))
}
