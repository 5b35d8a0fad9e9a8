// Package document reads a YAML or JSON file, however an editor saved it, into a tree that knows
// its line numbers.
package document

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxBytes = 1 << 20

// An Error says why a file cannot be read or parsed. Line is 0 if no one line is at fault.
type Error struct {
	Line    int
	Message string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.Message
	}
	return fmt.Sprintf("line %d: %s", e.Line, e.Message)
}

// Read returns the tree of the file at path.
func Read(path string) (*yaml.Node, *Error) {
	text, err := readLimited(path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathErr.Err // the caller names the file
	}
	switch {
	case err != nil:
		return nil, &Error{Message: "cannot be read: " + err.Error()}
	case len(text) > maxBytes:
		return nil, &Error{Message: "is larger than 1 MiB"}
	}
	return Parse(text)
}

func readLimited(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxBytes+1))
}

// Parse returns the tree of a file's contents.
func Parse(text []byte) (*yaml.Node, *Error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, &Error{Message: "cannot be decoded: " + err.Error()}
	}
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n")
	for i, line := range lines {
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return nil, &Error{i + 1, "this is not UTF-8 text: save the file as UTF-8"}
		}
		if strings.Trim(line, " \t") == "" {
			lines[i] = "" // YAML would take a stray tab for indentation
		}
	}
	text = []byte(strings.Join(lines, "\n"))

	isJSON := json.Valid(text)
	if isJSON {
		text = jsonToYAML(text)
	}
	var root *yaml.Node
	for documents := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var next yaml.Node
		err := documents.Decode(&next)
		switch {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, &Error{Message: "is empty"}
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, syntaxError(err, text)
		case len(next.Content) == 0 || IsNull(next.Content[0]) && !isJSON: // an empty document
		case root != nil:
			return nil, &Error{next.Line, "a second document starts here, and the file must have one"}
		default:
			root = next.Content[0]
		}
	}
}

// jsonString matches a JSON string, and the colon after it if it is a key.
var jsonString = regexp.MustCompile(`("(?:[^"\\]|\\.)*")(\s*:)?`)

// jsonToYAML rewrites the parts of valid JSON that the YAML parser refuses, and keeps every value on
// its line. Those are tabs, escapes such as \/ and surrogate pairs, and a key that is very long or
// has its colon on a later line, which YAML allows only after a "?".
func jsonToYAML(text []byte) []byte {
	text = bytes.ReplaceAll(text, []byte("\t"), []byte(" "))
	return jsonString.ReplaceAllFunc(text, func(match []byte) []byte {
		parts := jsonString.FindSubmatch(match)
		var s string
		_ = json.Unmarshal(parts[1], &s) // the JSON is valid
		if colon := parts[2]; len(colon) > 0 {
			return fmt.Appendf(nil, "? %+q%s", s, colon)
		}
		return fmt.Appendf(nil, "%+q", s)
	})
}

// IsNull reports whether n is null or was left empty.
func IsNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

var (
	yamlError    = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)
	slashComment = regexp.MustCompile(`(?m)^[ \t]*(//|/\*)`)
)

// commonMistakes are the usual causes of a syntax error. The parser tends to blame an earlier line for them.
var commonMistakes = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{regexp.MustCompile(`(?m)^ *\t[ \t]*[^#\s]`), "YAML is indented with spaces, and this line has a tab"},
	{regexp.MustCompile(`(?m)^[^#"'\n]*\x{A0}`), "this line has a no-break space, as text from a web page may: type a plain one"},
	{regexp.MustCompile("(?m)^```"), "this line is Markdown, and must be removed"},
	{regexp.MustCompile(`(?m)^[^#\n]*: +\[[0-9a-fA-F:]+\]:\d`), `an IPv6 address needs quotes, as in "[::1]:5600"`},
}

func syntaxError(err error, text []byte) *Error {
	lineAt := func(offset int) int { return 1 + bytes.Count(text[:offset], []byte("\n")) }
	if at := slashComment.FindIndex(text); at != nil {
		return &Error{lineAt(at[0]), "JSON has no comments, and those of YAML start with #"}
	}
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		if bad, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, new(any))); ok {
			return &Error{lineAt(max(int(bad.Offset)-1, 0)), "this is not valid JSON: " + bad.Error()}
		}
	}
	for _, mistake := range commonMistakes {
		if at := mistake.pattern.FindIndex(text); at != nil {
			return &Error{lineAt(at[0]), mistake.advice}
		}
	}
	parts := yamlError.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(parts[1]) // 0 if the parser names none
	return &Error{line, "this is not valid YAML: " + parts[2]}
}
