package sidecar

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/tools/doctor"
)

// doctor returns the exit code and each finding as "status: detail; fix", by name.
func (n *node) doctor(args ...string) (int, map[string]string) {
	n.t.Helper()
	code, out, stderr := n.run(append([]string{"doctor", "--json"}, args...)...)
	var report struct{ Checks []doctor.Check }
	require.NoError(n.t, json.Unmarshal([]byte(out), &report), stderr)
	findings := map[string]string{}
	for _, c := range report.Checks {
		assert.Equal(n.t, c.Status == doctor.Warn || c.Status == doctor.Fail, c.Fix != "", "%+v", c)
		findings[c.Name] = string(c.Status) + ": " + c.Detail + "; " + c.Fix
	}
	return code, findings
}

func TestDoctorBesideItsSidecar(t *testing.T) {
	t.Parallel()
	free, err := net.Listen("tcp", "127.0.0.4:0") // no other test takes ports there
	require.NoError(t, err)
	n := configure(t, object{"listen": "127.0.0.4:0", "transports": []object{
		{"name": "shm"}, {"name": "tcp", "options": object{"port": free.Addr().(*net.TCPAddr).Port}},
	}})
	code, findings := n.doctor()
	assert.Equal(t, 1, code)
	assert.Regexp(t, `^fail: .*address already in use`, findings["transport tcp"])
	free.Close()

	for _, socket := range []string{"is free", "is running"} {
		code, findings := n.doctor()
		assert.Equal(t, 0, code, findings)
		assert.Contains(t, findings["socket"], socket)
		assert.Regexp(t, `^pass: .*moved 8 MiB, verified`, findings["transport shm"])
		assert.Regexp(t, `^pass: .*moved 8 MiB, verified`, findings["transport tcp"])
		if socket == "is free" {
			n.start()
		}
	}
	assert.Zero(t, n.status().Live)
}

func TestDoctorFindsEveryFault(t *testing.T) {
	t.Parallel()
	other := start(t, nil)
	file := filepath.Join(other.files.Dir, "secret")
	require.NoError(t, os.WriteFile(file, []byte(secret), 0o600))
	require.NoError(t, os.Chmod(file, 0o644))
	n := configure(t, object{
		"listen": other.status().Address, "metrics": other.metricsAddress(), "socket": "missing/s", "secret_file": file,
		"cache": object{"blocks": 1 << 30},
		"transports": []object{
			{"name": "shm"}, {"name": "tcp", "options": object{"steams": 2}}, {"name": "absent"}, {"name": "spare", "optional": true},
		},
	})
	n.wrapper = []string{"sh", "-c", `ulimit -n 512 && exec "$@"`, "sh"}
	code, findings := n.doctor()
	assert.Equal(t, 1, code)
	for name, want := range map[string]string{
		"socket":           `^fail: .*create the folder missing`,
		"listen":           `^fail: .*in use`,
		"metrics":          `^fail: .*in use`,
		"secret":           `^warn: .*chmod`,
		"memory":           `^fail: .*24 TiB.*lower cache.blocks to \d+`,
		"descriptors":      `^warn: the limit is 512`,
		"transport shm":    `^pass`,
		"transport tcp":    `^fail: .*unknown option "steams"`,
		"transport absent": `^fail: .*not found`,
		"transport spare":  `^warn: .*not found`,
	} {
		assert.Regexp(t, want, findings[name], name)
	}
}

func TestDoctorVerifiesTheBytes(t *testing.T) {
	t.Parallel()
	plugin := faulty.New(t, "tcp", faulty.FlipBit)
	code, findings := configure(t, object{"transports": []object{{"name": "tcp", "path": plugin.Path, "env": plugin.Env}}}).doctor()
	assert.Equal(t, 1, code)
	assert.Regexp(t, `^fail: .*started, but .*kvhaul conform`, findings["transport tcp"])
}

func TestDoctorOnSecrets(t *testing.T) {
	t.Parallel()
	_, findings := configure(t, only("shm")).withSecret("short").doctor()
	assert.Regexp(t, `^fail: KVHAUL_SECRET holds a secret of 5 bytes.*openssl`, findings["secret"])
	_, findings = configure(t, object{"listen": ":0", "advertise": "localhost"}).doctor()
	assert.Regexp(t, `^fail: there is none.*openssl`, findings["secret"])
	_, findings = configure(t, object{"other_secret_files": []string{"/nowhere"}}).withSecret(secret).doctor()
	assert.Regexp(t, `^fail: other_secret_files.*/nowhere`, findings["secret"])
}

func TestDoctorBehindAForwardedPort(t *testing.T) {
	t.Parallel()
	tcp := object{"name": "tcp", "options": object{"port": 5611, "advertise_port": 1}}
	code, findings := configure(t, object{"listen": "127.0.0.6:0", "transports": []object{tcp}}).doctor() // no other test takes ports there
	assert.Zero(t, code, findings)
}

func TestDoctorGreetsPeers(t *testing.T) {
	t.Parallel()
	gone := start(t, object{"listen": "127.0.0.5:0"}) // no other test takes ports there
	peers := map[string]string{
		start(t, nil).status().Address:                                  `^pass: .*will use tcp`,
		start(t, object{"cache": object{"layers": 9}}).status().Address: `^fail: incompatible: .*layers is 3 here and 9 there.*the same in both`,
		configure(t, nil).withSecret(secret).start().status().Address:   `^fail: unauthorized: .*same secret`,
		start(t, only("shm")).status().Address:                          `^fail: no_transport: .*list a transport`,
		gone.status().Address:                                           `^fail: peer_lost: .*is running`,
	}
	require.NoError(t, gone.stdin.Close())
	gone.exitCode()

	var args []string
	for address := range peers {
		args = append(args, "--peer", address)
	}
	code, findings := configure(t, only("tcp")).doctor(args...)
	assert.Equal(t, 1, code)
	for address, want := range peers {
		assert.Regexp(t, want, findings["peer "+address])
	}
}
