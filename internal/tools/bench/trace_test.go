package bench

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

const smallTrace = `{"timestamp": 0, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]}
{"timestamp": 4, "input_length": 1500, "output_length": 9, "hash_ids": [1, 2, 4]}
{"timestamp": 5, "input_length": 1100, "output_length": 9, "hash_ids": [1, 2, 3]}
{"timestamp": 8, "input_length": 600, "output_length": 9, "hash_ids": [5, 2]}
`

func TestATraceSkipsThePrefixesAlreadySeen(t *testing.T) {
	want := []Request{{0, 1100}, {1024, 1500}, {1100, 1100}, {0, 600}}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(smallTrace)
	require.NoError(t, err)
	for name, text := range map[string]string{
		"plain":         smallTrace,
		"BOM and CRLF":  "\ufeff" + strings.ReplaceAll(smallTrace, "\n", "\r\n"),
		"blank lines":   strings.ReplaceAll(smallTrace, "\n", "\n \n"),
		"no last break": strings.TrimSpace(smallTrace),
		"UTF-16":        utf16,
		"floats":        strings.NewReplacer("1500", "1.5e3", "[1, 2, 4]", "[1.0, 2.0, 4.0]").Replace(smallTrace),
		"strings":       strings.NewReplacer("1500", `"1500"`, "[1, 2, 4]", `["1", "2", "4"]`).Replace(smallTrace),
		"long hashes":   strings.NewReplacer("3]", "18446744073709551613]", "4]", "18446744073709551614]").Replace(smallTrace),
	} {
		got, err := ReadTrace(strings.NewReader(text), 10)
		require.NoError(t, err, name)
		require.Equal(t, want, got, name)
	}
	got, err := ReadTrace(strings.NewReader(smallTrace), 2)
	require.NoError(t, err)
	require.Equal(t, want[:2], got)
}

func TestABadLineIsNamedEvenIfItIsNotUsed(t *testing.T) {
	for line, want := range map[string]string{
		`{"input_length": 10, "hash_ids": [1`:             "not one JSON object",
		"{}\r{}":                                          "CR alone",
		`null`:                                            "not one JSON object",
		`{"input_length": 10}`:                            "needs both",
		`{"input_length": 0, "hash_ids": []}`:             "input_length is 0",
		`{"input_length": 1.5, "hash_ids": []}`:           "input_length is 1.5",
		`{"input_length": "NaN", "hash_ids": []}`:         "input_length is",
		`{"input_length": 1e30, "hash_ids": []}`:          "input_length is 1e30",
		`{"input_length": 10, "hash_ids": null}`:          "must be a list",
		`{"input_length": 10, "hash_ids": [null]}`:        "hash_ids has null",
		`{"input_length": 64, "hash_ids": [1, 2, 3, 4]}`:  "each must stand for 512",
		`{"` + strings.Repeat("x", maxTraceLine) + `":1}`: "longer than",
	} {
		_, err := ReadTrace(strings.NewReader(smallTrace+"\n"+line+"\n"), 1)
		require.ErrorContains(t, err, "line 6: ")
		require.ErrorContains(t, err, want)
	}
	_, err := ReadTrace(strings.NewReader("\n"), 1)
	require.ErrorContains(t, err, "no request")
}

func FuzzTrace(f *testing.F) {
	f.Add(smallTrace)
	f.Fuzz(func(t *testing.T, text string) {
		requests, _ := ReadTrace(strings.NewReader(text), 10)
		for _, r := range requests {
			require.True(t, 0 <= r.Skip && r.Skip <= r.Tokens && 1 <= r.Tokens && r.Tokens <= MaxTokens, "%+v", r)
		}
	})
}
