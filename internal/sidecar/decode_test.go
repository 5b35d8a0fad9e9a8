package sidecar

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
)

const someTickets = `"tickets": [{"address": "127.0.0.7:1", "key": "0123456789abcdef0123456789abcdef", "incarnation": "1"}]`

var validBodies = []string{
	`{"id": "r", "blocks": [-1, 3], "tokens": 20, "skip_tokens": 16, "key": "0123456789abcdef0123456789abcdef"}`,
	`{"id": "\ud83d\ude00\ufffd\\ud800", ` + someTickets + `, "timeout_ms": 1500}`,
	`{"id": "r", ` + someTickets + `, "blocks": [ 1 ,2 ], "tokens": null, "skip_tokens": 0}`,
	`{"id": "r", ` + someTickets + `, "groups": {"a": {"blocks": [1], "tokens": 2}, "b": {"blocks": []}}}`,
}

func TestDecodeTakesWhatEncodersWrite(t *testing.T) {
	var pull api.Pull
	body := "\r\n" + `{"id": "\ud83d\ude00\ufffd\\ud800", "tickets": [{"address": "a", "key": "k", "incarnation": null, "later": {"a": [1]}}],
		"blocks": [ -1 ,2.0,
		3 ], "tokens": null, "timeout_ms": 1.5e3}`
	require.NoError(t, decodeMessage([]byte(body), &pull))
	assert.Equal(t, api.Pull{
		ID: "😀\ufffd\\ud800", Tickets: []api.Ticket{{Address: "a", Key: "k"}}, Blocks: []int{-1, 2, 3}, TimeoutMS: 1500,
	}, pull)
}

func TestDecodeRefuses(t *testing.T) {
	for body, says := range map[string]string{
		``:                       "not JSON",
		`{"id": "r"} {}`:         "not JSON",
		`null`:                   "must be an object",
		"{\"id\": \"\xff\"}":     "not UTF-8",
		`{"id": "\ud800x"}`:      "half of a surrogate pair",
		`{"id": 7}`:              "id must be a string",
		`{"id": null}`:           "id must be a string",
		`{"ID": "r"}`:            `unknown field "ID": did you mean id?`,
		`{"priority": null}`:     `unknown field "priority": the fields are id, tickets`,
		`{"id": "r", "id": "s"}`: "id is given twice",
		`{"groups": []}`:         "groups must be an object",
		`{"groups": {"a": {}}}`:  `groups["a"].blocks is required`,
		`{"groups": {"a": {"blocks": [], "token": 1}}}`:          "did you mean tokens?",
		`{"groups": {"a": {"blocks": []}, "a": {"blocks": []}}}`: `groups has "a" twice`,
		`{"blocks": [1, null]}`:                                  "blocks[1] must be a block number",
		`{"blocks": [[1, 2]]}`:                                   "blocks[0] must be a block number",
		`{"blocks": ["1,2"]}`:                                    "blocks[0] must be a block number",
		`{"blocks": 1}`:                                          "blocks must be a list",
		`{"tokens": 1.5}`:                                        "tokens is 1.5, and must be a whole number",
		`{"tokens": "16"}`:                                       "must be a whole number",
		`{"tokens": 1e30}`:                                       "must be a whole number",
		`{"tickets": {}}`:                                        "tickets must be a list",
		`{"tickets": [null]}`:                                    "tickets[0] must be an object",
		`{"tickets": [{"ticket": {}}]}`:                          "tickets[0].address is required",
		`{"tickets": [{"address": "a"}]}`:                        "tickets[0].key is required",

		`{"tickets": [` + strings.Repeat(`{"address": "", "key": ""},`, 1024) + `{}]}`: "more than 1024 entries",
	} {
		err := decodeMessage([]byte(body), new(api.Pull))
		assert.Equal(t, api.Invalid, api.Code(err), "%.80s", body)
		assert.ErrorContains(t, err, says, "%.80s", body)
	}
}

// FuzzDecode holds the strict decoder to the standard one wherever both accept a body.
func FuzzDecode(f *testing.F) {
	for _, body := range validBodies {
		f.Add([]byte(body))
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		for _, pair := range [][2]any{
			{&api.Offer{}, &api.Offer{}}, {&api.Hold{}, &api.Hold{}}, {&api.Pull{}, &api.Pull{}},
			{&api.Extension{}, &api.Extension{}}, {&api.Attach{}, &api.Attach{}},
		} {
			if err := decodeMessage(body, pair[0]); err != nil {
				require.Equal(t, api.Invalid, api.Code(err))
				require.Less(t, len(err.Error()), 2000)
			} else if json.Unmarshal(body, pair[1]) == nil {
				ours, _ := json.Marshal(pair[0])
				standard, _ := json.Marshal(pair[1])
				require.Equal(t, string(standard), string(ours))
			}
		}
	})
}
