package sidecar

import (
	"bytes"
	"encoding/json"
	"iter"
)

// elements yields the entries of a list, or an object's keys and values in turn, from valid JSON with
// no space around it. They are parts of text: a json.Decoder would copy a large body several times
// over at each level.
func elements(text []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		start, depth, quoted := 1, 0, false
		for i := 1; i < len(text); i++ {
			switch c := text[i]; {
			case c == '"':
				quoted = !quoted
			case c == '\\':
				i++
			case quoted:
			case c == '[' || c == '{':
				depth++
			case depth > 0:
				if c == ']' || c == '}' {
					depth--
				}
			case c == ',' || c == ':' || i == len(text)-1:
				if element := bytes.TrimSpace(text[start:i]); len(element) > 0 && !yield(element) {
					return
				}
				start = i + 1
			}
		}
	}
}

// members yields the names and values of such an object.
func members(text []byte) iter.Seq2[string, []byte] {
	return func(yield func(string, []byte) bool) {
		name, isKey := "", true
		for element := range elements(text) {
			if isKey {
				_ = json.Unmarshal(element, &name) // a key is a string
			} else if !yield(name, element) {
				return
			}
			isKey = !isKey
		}
	}
}
