package nixl

import (
	"os"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/plugins/nixl/internal/nixltest"
)

type settings = map[string]string

func TestStartFailuresSayWhy(t *testing.T) {
	notALibrary := filepath.Join(t.TempDir(), libraryName)
	require.NoError(t, os.WriteFile(notALibrary, []byte("text"), 0o600))
	rdma := settings{"require_rdma": "true"}

	for name, c := range map[string]struct {
		options, params settings
		want            []string
	}{
		"no library":      {settings{"library": "/nowhere/lib.so"}, nil, []string{"/nowhere/lib.so", "Install NIXL"}},
		"not a library":   {settings{"library": filepath.Dir(notALibrary)}, nil, []string{notALibrary, "Install NIXL"}},
		"missing symbol":  {settings{"library": nixltest.Double(t, "OLD")}, nil, []string{"lacks nixl_capi_make_xfer_req", "Install NIXL"}},
		"stub build":      {settings{"library": nixltest.Double(t, "STUB")}, nil, []string{"stub build", "Install NIXL"}},
		"missing backend": {settings{"backend": "uccl"}, nil, []string{"no UCCL backend, only [UCX, Other, LIBFABRIC]", "Install NIXL"}},
		"unsafe backend":  {settings{"backend": "Mooncake"}, nil, []string{"timed out as done"}},
		"unknown version": {settings{"library": nixltest.Double(t, "FUTURE")}, nil, []string{"is 1.6.0", "any_version"}},
		"backend refuses": {nil, settings{"refuse": "no usable transports"}, []string{"UCX said: no usable transports"}},

		"unknown option":    {settings{"device": "x"}, nil, []string{`unknown option "device"`}},
		"no window":         {settings{"window": "0"}, nil, []string{"option window is 0"}},
		"too parallel":      {settings{"parallel": "1000"}, nil, []string{"option parallel is 1000"}},
		"no error handling": {nil, settings{"ucx_error_handling_mode": "none"}, []string{"must stay peer"}},
		"devices elsewhere": {settings{"backend": "other", "devices": "x"}, nil, []string{"devices is for the UCX backend"}},

		"RDMA elsewhere": {settings{"backend": "other", "require_rdma": "true"}, nil, []string{"needs the UCX backend"}},
		"RDMA over TCP":  {rdma, settings{"route": "software emulation | tcp/eth0"}, []string{"require_rdma", "tcp/eth0"}},
		"RDMA emulated":  {rdma, settings{"route": "software emulation | ud_verbs/mlx5_0:1"}, []string{"require_rdma", "emulation"}},
		"RDMA unknown":   {rdma, settings{"route": ""}, []string{"require_rdma", "did not say"}},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := tryOpen(t, c.options, c.params)
			for _, want := range c.want {
				require.ErrorContains(t, err, want)
			}
		})
	}
}

func TestALibraryIsLoadedWithItsNeighbours(t *testing.T) {
	_, err := loadLibrary(nixltest.Wrapped(t))
	require.NoError(t, err)
}

func TestAnyVersionCanBeAskedFor(t *testing.T) {
	assert.Contains(t, open(t, settings{"library": nixltest.Double(t, "FUTURE"), "any_version": "true"}, nil).Describe(), "NIXL 1.6.0 is /")
}

func TestOnlyNvidiasGPUsCount(t *testing.T) {
	machine := func(vendor, class string) bool {
		return hasNvidiaGPU(fstest.MapFS{"sys/bus/pci/devices/0/vendor": {Data: []byte(vendor)}, "sys/bus/pci/devices/0/class": {Data: []byte(class)}})
	}
	assert.True(t, machine("0x10de\n", "0x030200\n"))
	assert.False(t, machine("0x10de\n", "0x068000\n"), "a switch")
	assert.False(t, machine("0x1002\n", "0x030200\n"))
}

func TestDescribeNamesTheRoute(t *testing.T) {
	source, reader := open(t, nil, nil), open(t, nil, settings{"route": "software emulation | tcp/eth0"})
	assert.Contains(t, reader.Describe(), "read from no peer yet")
	reader.dial(t, source)
	assert.Contains(t, reader.Describe(), "UCX reads over tcp/eth0 (software emulation)")

	rdma := open(t, settings{"require_rdma": "true"}, settings{"route": "zero-copy | rc_mlx5/mlx5_0:1"})
	assert.Contains(t, rdma.Describe(), "UCX reads over rc_mlx5/mlx5_0:1 (zero-copy)")
}

func first[T any](v T, _ error) T { return v }

func TestSearch(t *testing.T) {
	if _, err := search(nil); err == nil {
		t.Skip("NIXL is on the loader's path, so the search ends there")
	}
	place := func(library string, folder ...string) string {
		path := filepath.Join(filepath.Join(folder...), libraryName)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.Symlink(library, path))
		return path
	}
	env := settings{"NIXL_PREFIX": t.TempDir(), "VIRTUAL_ENV": t.TempDir()}
	packages := filepath.Join(t.TempDir(), "[odd]")
	env[packagesVariable] = "/nowhere:" + packages
	var folders []string // without the machine's own, where the real one may be
	for _, f := range usualFolders(func(name string) string { return env[name] }) {
		if rel, _ := filepath.Rel(filepath.Dir(env["NIXL_PREFIX"]), f); filepath.IsLocal(rel) {
			folders = append(folders, f)
		}
	}

	stub := place(nixltest.Double(t, "STUB"), env["NIXL_PREFIX"], "lib64")
	_, err := search(folders)
	for _, want := range []string{stub + ": it is a stub build", "loader's path", env["VIRTUAL_ENV"], "pip install nixl"} {
		require.ErrorContains(t, err, want)
	}

	place(nixltest.Double(t), env["VIRTUAL_ENV"], "lib/python3.12/site-packages/.nixl_cu12.mesonpy.libs")
	lib, err := search(folders)
	require.NoError(t, err)
	assert.Equal(t, "1.5.2", first(checkVersion(lib.Path)))

	place(nixltest.Double(t, "FUTURE"), packages, ".nixl_cu13.mesonpy.libs")
	lib, err = search(folders)
	require.NoError(t, err)
	assert.Equal(t, "1.6.0", first(checkVersion(lib.Path)), "the Python that started the host comes before the active one")
}

func TestUCXEnvironment(t *testing.T) {
	for name, c := range map[string]struct {
		options        options
		bind           string
		given          settings
		devices, tls   string
		gpu            bool
		wantErrorAbout string
	}{
		"loopback stays closed":       {bind: "127.0.0.1", devices: "lo", tls: "^sysv,tcp"},
		"so does IPv6 loopback":       {bind: "::1", devices: "lo", tls: "^sysv,tcp"},
		"elsewhere all but TCP":       {bind: "0.0.0.0", tls: "^sysv,tcp"},
		"all is not a name":           {given: settings{"UCX_TLS": "all"}, tls: "^sysv,tcp"},
		"nor is a list of refusals":   {given: settings{"UCX_TLS": "^ud"}, tls: "^sysv,tcp,ud"},
		"TCP by its name":             {given: settings{"UCX_TLS": "rc,tcp"}},
		"TCP by its device":           {options: options{Devices: []string{"eth0"}}, devices: "eth0", tls: "^sysv"},
		"the operator's variable":     {bind: "127.0.0.1", given: settings{"UCX_NET_DEVICES": "eth1"}, tls: "^sysv,tcp"},
		"the option beats it":         {options: options{Devices: []string{"a:1", "b:1"}}, given: settings{"UCX_NET_DEVICES": "c"}, devices: "a:1,b:1", tls: "^sysv,tcp"},
		"RDMA rules out the rest":     {options: options{RequireRDMA: true}, bind: "127.0.0.1", tls: "ib"},
		"RDMA beside a GPU":           {options: options{RequireRDMA: true}, gpu: true, tls: "ib,cuda_copy"},
		"a list beside a GPU":         {given: settings{"UCX_TLS": "tcp"}, gpu: true, tls: "tcp,cuda_copy"},
		"a list that has the GPU":     {given: settings{"UCX_TLS": "tcp,cuda"}, gpu: true},
		"no list beside a GPU":        {gpu: true, tls: "^sysv,tcp"},
		"RDMA transports are kept":    {options: options{RequireRDMA: true}, given: settings{"UCX_TLS": "rc_x,dc,cuda_copy"}},
		"RDMA with TCP allowed":       {options: options{RequireRDMA: true}, given: settings{"UCX_TLS": "rc,tcp"}, wantErrorAbout: "UCX_TLS=rc,tcp"},
		"RDMA with a list of refusal": {options: options{RequireRDMA: true}, given: settings{"UCX_TLS": "^rc"}, wantErrorAbout: "UCX_TLS=^rc"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine()
			if c.gpu {
				m.gpu(below(1, 2), 0)
			}
			env, err := ucxEnvironment(c.options, c.bind, m, func(name string) string { return c.given[name] })
			if c.wantErrorAbout != "" {
				require.ErrorContains(t, err, c.wantErrorAbout)
				return
			}
			require.NoError(t, err)
			assert.Equal(t, c.devices, env["UCX_NET_DEVICES"])
			assert.Equal(t, c.tls, env["UCX_TLS"])
		})
	}
}
