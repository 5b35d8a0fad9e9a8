package cli

import (
	"encoding/json"
	"encoding/xml"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/faulty"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func runConform(t *testing.T, args ...string) (code int, stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	code = Run(t.Context(), append([]string{"conform"}, args...), strings.NewReader(""), &out, &errs)
	return code, out.String(), errs.String()
}

func TestConformPrintsATable(t *testing.T) {
	code, stdout, stderr := runConform(t, testbin.Build(t, "cmd/kvhaul-plugin-tcp"), "--option", "streams=3", "--run", "read,^st.rt")
	assert.Equal(t, exitOK, code, stderr)
	assert.Regexp(t, `^CHECK .*\nstart +pass .* 3 streams.*\nread +pass .*\n\n2 passed, 0 failed, 0 incomplete, 0 skipped in .*\n.*--thorough.*\n$`, stdout)
}

func TestConformReportsAFailureInEveryForm(t *testing.T) {
	junit := filepath.Join(t.TempDir(), "report.xml")
	plugin := faulty.New(t, faulty.Basic, "copies-nothing")
	args := []string{plugin.Path, "--env", "ODD=it's a,b", "--run", "start,read,sizes", "--json", "--junit", junit}
	for name, value := range plugin.Env {
		args = append(args, "--env", name+"="+value)
	}
	code, stdout, stderr := runConform(t, args...)
	assert.Equal(t, exitFailed, code)
	assert.Regexp(t, `read +FAIL .*\n +rule: +One plugin.*\n +seen: .*had not been written\n +again: kvhaul conform `, stderr)

	var report struct {
		Checks []struct{ Name, Status, Detail, Again string }
	}
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	require.Len(t, report.Checks, 3)
	for i, want := range []string{"start pass", "read fail", "sizes skip"} {
		assert.Equal(t, want, report.Checks[i].Name+" "+report.Checks[i].Status)
	}

	var file struct {
		Suite struct {
			Tests    int      `xml:"tests,attr"`
			Failures int      `xml:"failures,attr"`
			Skipped  int      `xml:"skipped,attr"`
			Texts    []string `xml:"testcase>failure"`
		} `xml:"testsuite"`
	}
	text, err := os.ReadFile(junit)
	require.NoError(t, err)
	require.NoError(t, xml.Unmarshal(text, &file))
	assert.Equal(t, []int{3, 1, 1}, []int{file.Suite.Tests, file.Suite.Failures, file.Suite.Skipped})
	require.Len(t, file.Suite.Texts, 1)
	assert.Contains(t, file.Suite.Texts[0], report.Checks[1].Detail)

	// The command that it suggests shows the same failure.
	again := exec.Command("/bin/sh", "-c", report.Checks[1].Again)
	again.Env = append(os.Environ(), "PATH="+filepath.Dir(testbin.Build(t, "cmd/kvhaul")))
	out, err := again.Output()
	assert.Error(t, err)
	assert.Regexp(t, regexp.QuoteMeta(report.Checks[1].Detail)+`(?s).*0 passed, 1 failed`, string(out))
}

func TestConformListsChecks(t *testing.T) {
	code, stdout, _ := runConform(t, "--list", "--run", "^exit-")
	assert.Equal(t, exitOK, code)
	assert.Regexp(t, `^exit-on-close +A plugin .*\nexit-with-host +A plugin .*\n$`, stdout)
}

func TestConformRefusesBadUsage(t *testing.T) {
	plugin, dir := testbin.Build(t, "cmd/kvhaul-plugin-tcp"), t.TempDir()
	for says, args := range map[string][]string{
		"takes one plugin program":        {},
		"no such file":                    {filepath.Join(dir, "absent")},
		"kvhaul-plugin-absent was not":    {"absent"},
		"is a folder":                     {dir},
		"is not executable":               {"conform_test.go"},
		"--option streams: give it as K=": {plugin, "--option", "streams"},
		"--env =1: give it as K=V":        {plugin, "--env", "=1"},
		"matches no check":                {plugin, "--run", "start,nothing"},
		"missing closing )":               {plugin, "--run", "("},
		"must be positive":                {plugin, "--timeout", "0s"},
		"--junit: open":                   {plugin, "--junit", filepath.Join(dir, "absent", "report.xml")},
	} {
		code, stdout, stderr := runConform(t, args...)
		assert.Equal(t, exitUsage, code, args)
		assert.Contains(t, stderr, says)
		assert.Empty(t, stdout)
	}
}
