package guard

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

// layers are the folders from the top down, as docs/architecture.md draws them. A package may
// import from its own layer and from those below.
var layers = []string{
	`cmd/.*|examples(/.*)?|test/.*`,
	`internal/testing/.*`,
	`internal/tools/.*`,
	`internal/sidecar(/.*)?`,
	`host`,
	`host/internal/.*`,
	`plugins/.*`,
	`sdk(/.*)?`,
	`internal/conformance(/.*)?`,
	`internal/plugin/.*`,
	`internal/memory/.*|internal/reach`,
	`internal/text/.*`,
}

func whole(pattern string) func(string) bool {
	return regexp.MustCompile(`^(` + pattern + `)$`).MatchString
}

func TestEveryImportPointsDown(t *testing.T) {
	layerOf := func(path string) int {
		return slices.IndexFunc(layers, func(layer string) bool { return whole(layer)(strings.TrimPrefix(path, module)) })
	}
	for _, line := range output(t, "go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "./...") {
		paths := strings.Fields(line)
		own := layerOf(paths[0])
		assert.NotEqual(t, -1, own, "%s is in no layer", paths[0])
		for _, path := range paths[1:] {
			if strings.HasPrefix(path, module) {
				assert.GreaterOrEqual(t, layerOf(path), own, "%s imports %s, which is above it", paths[0], path)
			}
		}
	}
}

// These rules are stricter than the layers. Our own packages are named from the module's root. Tests may import anything.
var importRules = []struct {
	why      string
	from     string
	direct   bool // the rule is about what from imports itself, and not all that it links
	never    string
	excepted string
}{
	{why: "the SDK knows no host and no plugin", from: `sdk(/.*)?`, never: `(host|plugins)(/.*)?`},
	{why: "the host knows no plugin", from: `host(/.*)?`, never: `plugins/.*`},
	{
		why: "our plugins are written as a vendor's would be", from: `plugins/.*`, direct: true,
		never: `(host|internal|cmd|plugins)(/.*)?`, excepted: `plugins/nixl/internal/.*`,
	},
	{why: "a vendor links whatever the SDK does", from: `sdk|sdk/(gate|stream)`, never: `github.com/(prometheus|spf13|stretchr)/.*|go.yaml.in/.*`},
	{why: "only the nixl plugin loads C code", from: `cmd/kvhaul(-plugin-(shm|tcp))?|host|sdk(/.*)?`, never: `github.com/ebitengine/purego|plugins/nixl`},
	{why: "shipped programs hold no test programs", from: `cmd/.*`, never: `internal/testing/.*|.*/nixltest`},
	{why: "the sidecar uses the host's public API alone", from: `internal/sidecar`, direct: true, never: `internal/plugin/.*`},
	{
		why: "the ledger has no I/O and no goroutines", from: `host/internal/(ledger(/.*)?|layout)`, direct: true,
		never: `(net|os|io|sync|syscall|math/rand|crypto/rand)(/.*)?`,
	},
	{why: "the ledger's roles know nothing of each other", from: `host/internal/ledger/.*`, never: `host/internal/ledger/(producer|consumer)`},
	{why: "the limit shares no code with what it is compared to", from: `internal/tools/bench/limit`, never: `(plugins|sdk|host)(/.*)?|internal/plugin/plan`},
	{why: "bytes are verified by code that knows nothing of plans", from: `internal/tools/pattern`, never: `host(/.*)?|internal/plugin/plan`},
}

func TestWhoImportsWhom(t *testing.T) {
	packages := output(t, "go", "list", "-f", `{{.ImportPath}}|{{join .Imports " "}}|{{join .Deps " "}}`, "./...")
	for _, rule := range importRules {
		from, never, excepted := whole(rule.from), whole(rule.never), whole(rule.excepted)
		applied := false
		for _, line := range packages {
			fields := strings.Split(strings.ReplaceAll(line, module, ""), "|")
			if !from(fields[0]) {
				continue
			}
			applied = true
			uses := fields[2]
			if rule.direct {
				uses = fields[1]
			}
			forbidden := slices.DeleteFunc(strings.Fields(uses), func(p string) bool { return !never(p) || excepted(p) })
			assert.Empty(t, forbidden, "%s imports these, but %s", fields[0], rule.why)
		}
		assert.True(t, applied, "no package matches %s", rule.from)
	}
}
