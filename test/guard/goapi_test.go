package guard

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// goAPI lists what other modules can use, a line for each thing that can break alone. A struct
// may gain fields, so each is a line. An interface may not gain methods, so it is one line.
// Config keys are here too, as the tags of fields.
func goAPI(t *testing.T) (found []string) {
	exports := map[string]string{}
	var public []string
	for _, line := range output(t, "go", "list", "-export", "-deps", "-f", "{{.ImportPath}} {{.Name}} {{.Export}}", "./host/...", "./sdk/...", "./plugins/...") {
		f := strings.SplitN(line+" ", " ", 3)
		exports[f[0]] = strings.TrimSpace(f[2])
		if strings.HasPrefix(f[0], module) && f[1] != "main" && !regexp.MustCompile(`/(internal|testdata)(/|$)`).MatchString(f[0]) {
			public = append(public, f[0])
		}
	}
	load := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })

	for _, path := range public {
		pkg, err := load.Import(path)
		require.NoError(t, err)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				for _, line := range describe(object) {
					require.NotContains(t, line, "/internal/", "an exported name has an internal type")
					found = append(found, strings.ReplaceAll(path+": "+line, module, ""))
				}
			}
		}
	}
	return found
}

func describe(object types.Object) (lines []string) {
	name := object.Name()
	switch o := object.(type) {
	case *types.Const:
		return []string{fmt.Sprintf("const %s %s = %s", name, typeOf(o.Type()), o.Val())}
	case *types.Var:
		return []string{fmt.Sprintf("var %s %s", name, typeOf(o.Type()))}
	case *types.Func:
		return []string{"func " + name + typeOf(o.Type())}
	}

	switch u := object.Type().Underlying().(type) {
	case *types.Interface:
		var methods []string
		for m := range u.Methods() {
			methods = append(methods, m.Name()+typeOf(m.Type()))
		}
		return []string{fmt.Sprintf("type %s interface { %s }", name, strings.Join(methods, "; "))}
	case *types.Struct:
		lines = append(lines, "type "+name+" struct")
		for i := range u.NumFields() {
			if f := u.Field(i); f.Exported() {
				lines = append(lines, strings.TrimSpace(fmt.Sprintf("field %s.%s %s %s", name, f.Name(), typeOf(f.Type()), strings.Join(publicTags.FindAllString(u.Tag(i), -1), " "))))
			}
		}
	default:
		lines = append(lines, fmt.Sprintf("type %s %s", name, typeOf(u)))
	}
	for selection := range types.NewMethodSet(types.NewPointer(object.Type())).Methods() {
		if m := selection.Obj(); m.Exported() {
			lines = append(lines, fmt.Sprintf("method (%s) %s%s", typeOf(m.(*types.Func).Signature().Recv().Type()), m.Name(), typeOf(m.Type())))
		}
	}
	return lines
}

// typeOf prints a type. The names of a function's parameters are no part of its API.
func typeOf(t types.Type) string {
	s, ok := t.(*types.Signature)
	if !ok {
		return types.TypeString(t, nil)
	}
	list := func(tuple *types.Tuple) string {
		var all []string
		for v := range tuple.Variables() {
			all = append(all, typeOf(v.Type()))
		}
		return "(" + strings.Join(all, ", ") + ")"
	}
	text := list(s.Params())
	if s.Variadic() {
		text += " variadic"
	}
	if s.Results().Len() > 0 {
		text += " " + list(s.Results())
	}
	return text
}

// publicTags name the keys of files and answers. Other tags are for our own decoder.
var publicTags = regexp.MustCompile(`(yaml|json):"[^"]*"`)
