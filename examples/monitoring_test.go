package examples_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

func TestMonitoringNamesOnlyMetricsThatExist(t *testing.T) {
	metric := regexp.MustCompile(`kvhaul_\w+`)
	known := metric.FindAllString(read(t, "../docs/metrics.md"), -1) // test/sidecar compares that with a real sidecar
	for _, file := range []string{"alerts.yaml", "alerts_test.yaml", "dashboard.json", "sidecar-dashboard.json"} {
		names := metric.FindAllString(read(t, "monitoring/"+file), -1)
		require.NotEmpty(t, names)
		for _, name := range names {
			assert.Contains(t, known, strings.TrimSuffix(name, "_bucket"), file)
		}
	}
}

func TestTheEnginesDashboardAndAlertsNeedNoSidecarsPort(t *testing.T) {
	alerts, _, found := strings.Cut(read(t, "monitoring/alerts.yaml"), "- name: kvhaul\n")
	require.True(t, found)
	assert.NotRegexp(t, `[^:]kvhaul_`, alerts+read(t, "monitoring/dashboard.json"))
}

func TestPromtoolAcceptsTheAlertsAndTheDashboard(t *testing.T) {
	if _, err := exec.LookPath("promtool"); err != nil {
		t.Skip("this needs promtool, which `make test-deployment` installs")
	}
	rules := "groups:\n"
	for _, name := range []string{"dashboard", "sidecar-dashboard"} {
		var dashboard struct {
			Panels []struct{ Targets []struct{ Expr string } }
		}
		require.NoError(t, json.Unmarshal([]byte(read(t, "monitoring/"+name+".json")), &dashboard))
		require.NotEmpty(t, dashboard.Panels)
		rules += "- name: " + name + "\n  rules:\n"
		for i, panel := range dashboard.Panels {
			for j, target := range panel.Targets {
				rules += fmt.Sprintf("  - {record: panel_%d_%d, expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
			}
		}
	}
	queries := filepath.Join(t.TempDir(), "queries.yaml")
	require.NoError(t, os.WriteFile(queries, []byte(rules), 0o600))

	for _, args := range [][]string{
		{"check", "rules", "--lint-fatal", "monitoring/alerts.yaml", queries}, {"test", "rules", "monitoring/alerts_test.yaml"},
	} {
		out, err := exec.CommandContext(t.Context(), "promtool", args...).CombinedOutput()
		assert.NoError(t, err, "%s", out)
	}
}
