package sidecar

import (
	"bytes"
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"
)

func FuzzSplittingAgreesWithTheLibrary(f *testing.F) {
	for _, seed := range []string{
		`[]`, `{ }`, `[ 1 , "a,\"]" , [[], {"b": "\\"}], null ]`, `{"a:\u0062" : {"c": [1, "}"]}, "": ""}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		text = bytes.TrimSpace(text)
		var list []json.RawMessage
		if json.Unmarshal(text, &list) == nil && list != nil {
			got := []json.RawMessage{}
			for element := range elements(text) {
				got = append(got, element)
			}
			require.Equal(t, list, got)
		}
		var object map[string]json.RawMessage
		if json.Unmarshal(text, &object) == nil && object != nil {
			got := map[string]json.RawMessage{}
			for name, value := range members(text) {
				got[name] = value
			}
			require.Equal(t, object, got)
		}
	})
}
