package guard

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

var record = flag.Bool("record", false, "add what is new to the lists in api/")

// TestReleasedAPIIsKept holds each surface against its list in api/. A list only ever grows.
func TestReleasedAPIIsKept(t *testing.T) {
	for name, surface := range map[string]func(*testing.T) []string{
		"go": goAPI, "python": pythonAPI, "commands": commands, "http": routes,
		"protocols": protocols, "options": pluginOptions, "metrics": metrics,
	} {
		t.Run(name, func(t *testing.T) {
			file := "api/" + name + ".txt"
			now := surface(t)
			require.NotEmpty(t, now)
			released := strings.FieldsFunc(read(t, file), func(r rune) bool { return r == '\n' })
			assert.Empty(t, without(released, now), "these are in %s and gone or changed, which breaks programs that use them", file)

			added := without(now, released)
			if !*record {
				assert.Empty(t, added, "these are new. If they are to be kept for ever, run `make api`")
				return
			}
			all := slices.Compact(slices.Sorted(slices.Values(append(released, added...))))
			require.NoError(t, os.WriteFile(filepath.Join(root, file), []byte(strings.Join(all, "\n")+"\n"), 0o644))
		})
	}
}

func without(all, some []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(s string) bool { return slices.Contains(some, s) })
}

// captures returns the groups of each match in some files, after the prefix that label gives.
func captures(t *testing.T, pattern string, label func(file string) string, files ...string) (found []string) {
	for _, file := range glob(t, files...) {
		if strings.HasSuffix(file, "_test.go") {
			continue
		}
		for _, m := range regexp.MustCompile(pattern).FindAllStringSubmatch(read(t, file), -1) {
			found = append(found, label(file)+m[1])
		}
	}
	return found
}

func pluginOptions(t *testing.T) []string {
	return captures(t, "`option:\"(\\w+)\"`", func(file string) string { return filepath.Base(filepath.Dir(file)) + " " }, "plugins/*/*.go")
}

func metrics(t *testing.T) []string {
	return captures(t, `"(kvhaul_\w+)"`, func(string) string { return "" }, "host/internal/metrics/*.go", "internal/sidecar/*.go")
}

func pythonAPI(t *testing.T) []string {
	if exec.Command("python3", "-c", "import sys; sys.exit(sys.version_info < (3, 9))").Run() != nil {
		t.Skip("this needs python3, 3.9 or later")
	}
	return output(t, "python3", "-B", "test/guard/testdata/python_api.py", "python")
}

// commands reads the subcommands and their flags from the program's help.
func commands(t *testing.T) (found []string) {
	program := testbin.Build(t, "cmd/kvhaul")
	help := func(args ...string) string { return strings.Join(output(t, program, append(args, "--help")...), "\n") }
	_, list, _ := strings.Cut(help(), "Available Commands:\n")
	list, _, _ = strings.Cut(list, "\n\n")
	for line := range strings.Lines(list) {
		command := strings.Fields(line)[0]
		found = append(found, command)
		_, flags, _ := strings.Cut(help(command), "\nFlags:\n")
		for _, m := range regexp.MustCompile(`(?m)^ {2}(?:(-\w), | {4})(--[\w-]+)`).FindAllStringSubmatch(flags, -1) {
			found = append(found, command+" "+m[2])
			if m[1] != "" {
				found = append(found, command+" "+m[1])
			}
		}
	}
	return found
}

// routes reads the calls and the fields of their messages from the OpenAPI description,
// which the sidecar's tests hold against the handlers.
func routes(t *testing.T) (found []string) {
	var description struct {
		Paths      map[string]map[string]any
		Components struct{ Schemas map[string]any }
	}
	require.NoError(t, yaml.Unmarshal([]byte(read(t, "docs/openapi.yaml")), &description))
	for path, methods := range description.Paths {
		for method := range methods {
			found = append(found, strings.ToUpper(method)+" "+path)
		}
	}
	var walk func(name string, schema any)
	walk = func(name string, schema any) {
		node, _ := schema.(map[string]any)
		properties, _ := node["properties"].(map[string]any)
		for field, child := range properties {
			found = append(found, name+"."+field)
			walk(name+"."+field, child)
		}
		if items, ok := node["items"]; ok {
			walk(name, items)
		}
	}
	for name, schema := range description.Components.Schemas {
		walk(name, schema)
	}
	return found
}

// protocols lists every call, field and enum value of the .proto files, with its number and type.
func protocols(t *testing.T) (found []string) {
	opening, comment := regexp.MustCompile(`^(?:message|enum|service|oneof) (\w+) \{$`), regexp.MustCompile(`\s*//.*`)
	for _, file := range glob(t, "proto/kvhaul/*/*/*.proto") {
		scope := []string{strings.ReplaceAll(strings.TrimPrefix(filepath.Dir(file), "proto/"), "/", ".")}
		for line := range strings.Lines(comment.ReplaceAllString(read(t, file), "")) {
			line = strings.TrimSpace(line)
			if m := opening.FindStringSubmatch(line); m != nil {
				scope = append(scope, m[1])
			} else if line == "}" {
				scope = scope[:len(scope)-1]
			} else if len(scope) > 1 && line != "" {
				found = append(found, fmt.Sprintf("%s: %s", strings.Join(scope, "."), line))
			}
		}
	}
	return found
}
