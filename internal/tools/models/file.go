package models

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFileMiB leaves room for a quantized model's file, which may list every tensor.
const maxFileMiB = 16

// readObject reads a JSON object as Python writes it and as an editor saves it.
func readObject(path string) (object, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, errors.Unwrap(err) // the caller names the file
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxFileMiB<<20+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileMiB<<20 {
		return nil, fmt.Errorf("is larger than %d MiB, which no model's config.json is", maxFileMiB)
	}
	text = quoteNonFinite(text)

	var top object
	err = json.Unmarshal(text, &top)
	if bad, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, fmt.Errorf("line %d: this is not valid JSON: %w", 1+bytes.Count(text[:max(bad.Offset-1, 0)], []byte("\n")), bad)
	}
	if err != nil || top == nil {
		return nil, errors.New("this is not a model's config.json, which is one JSON object")
	}
	return top, nil
}

// quoteNonFinite makes strings of the numbers that Python writes and JSON does not have.
func quoteNonFinite(text []byte) []byte {
	var out []byte
	copied, inString := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			inString = !inString
		case inString && c == '\\':
			i++
		case !inString && (c == '-' || c == 'I' || c == 'N'):
			for _, word := range []string{"-Infinity", "Infinity", "NaN"} {
				if bytes.HasPrefix(text[i:], []byte(word)) {
					out = fmt.Appendf(out, "%s%q", text[copied:i], word)
					copied = i + len(word)
					i = copied - 1
					break
				}
			}
		}
	}
	return append(out, text[copied:]...)
}
