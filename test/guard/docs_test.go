package guard

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func TestLinksInTheManualLeadSomewhere(t *testing.T) {
	link, code := regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`), regexp.MustCompile("(?s)```.*?```")
	for _, page := range glob(t, "*.md", "docs/*.md", "examples/*/*.md") {
		for _, m := range link.FindAllStringSubmatch(code.ReplaceAllString(read(t, page), ""), -1) {
			target := page
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(page), m[1])
			}
			if _, err := os.Stat(filepath.Join(root, target)); assert.NoError(t, err, page) && m[2] != "" {
				assert.Contains(t, anchors(read(t, target)), m[2], "%s links to a heading of %s", page, target)
			}
		}
	}
}

func anchors(page string) (all []string) {
	punctuation := regexp.MustCompile(`[^\w -]`)
	for _, m := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-"))
	}
	return all
}

func TestTheREADMEListsEveryPage(t *testing.T) {
	readme := read(t, "README.md")
	for _, page := range glob(t, "docs/*.md") {
		assert.True(t, strings.Contains(readme, "("+page+")"), page)
	}
}

func TestThePythonPackageHasTheProgramsVersion(t *testing.T) {
	words := strings.Fields(output(t, testbin.Build(t, "cmd/kvhaul"), "version")[0])
	require.Greater(t, len(words), 1)
	assert.Contains(t, read(t, "python/pyproject.toml"), "\nversion = \""+words[1]+"\"\n")
}
