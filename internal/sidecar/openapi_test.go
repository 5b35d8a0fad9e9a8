package sidecar

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kvhaul/kvhaul/host"
	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/testing/testbin"
)

func description(t *testing.T) *openapi3.T {
	doc, err := openapi3.NewLoader().LoadFromFile("../../docs/openapi.yaml")
	require.NoError(t, err)
	require.NoError(t, doc.Validate(t.Context()))
	return doc
}

func openHandler(t testing.TB) *handler {
	config := host.Config{
		Listen: "127.0.0.1:0", Logger: hclog.NewNullLogger(),
		AllowedNetworks: []string{"127.0.0.6/32"},
		Cache:           host.Cache{Model: "m", DType: "uint8", Layers: 1, KVHeads: 1, HeadSize: 8, Blocks: 8},
		Transports:      []host.Transport{{Name: "shm", Path: testbin.Build(t, "cmd/kvhaul-plugin-shm")}},
		Timeouts:        host.Timeouts{Start: maxWait, Stall: maxWait, Lease: maxWait, Drain: 1},
	}
	h, err := host.Open(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, h.Close()) })
	return newHandler(h, config, func() (host.Config, error) { return config, nil })
}

func TestDescriptionHasEveryRouteAndField(t *testing.T) {
	doc := description(t)
	var described, served []string
	for path, item := range doc.Paths.Map() {
		for method := range item.Operations() {
			described = append(described, method+" "+path)
		}
	}
	for _, r := range routes {
		served = append(served, r.method+" "+r.path)
	}
	assert.ElementsMatch(t, served, described)

	var compare func(message reflect.Type)
	compare = func(message reflect.Type) {
		for message.Kind() == reflect.Pointer || message.Kind() == reflect.Slice || message.Kind() == reflect.Map {
			message = message.Elem()
		}
		if message.Kind() != reflect.Struct {
			return
		}
		require.Contains(t, doc.Components.Schemas, message.Name())
		schema := doc.Components.Schemas[message.Name()].Value
		var fields, required []string
		for field := range message.Fields() {
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if fields = append(fields, name); options == "" {
				required = append(required, name)
			}
			compare(field.Type)
		}
		assert.ElementsMatch(t, fields, slices.Collect(maps.Keys(schema.Properties)), "the fields of %s", message)
		assert.ElementsMatch(t, required, schema.Required, "the required fields of %s", message)
	}
	for _, message := range []any{api.Attach{}, api.Attached{}, api.Requests{}, api.Offer{}, api.Extension{}, api.Offered{}, api.Hold{}, api.Pull{}, api.Events{}, api.Status{}, api.Refusal{}} {
		compare(reflect.TypeOf(message))
	}
}

// A witness makes calls, holds each to the description, and notes which of its answers it has seen.
type witness struct {
	t           *testing.T
	doc         *openapi3.T
	url         string
	incarnation string
	seen        map[string]bool
}

// call returns the answer's status, followed by the code of a refusal; and the answer's body.
func (w *witness) call(method, target, body string) (outcome, answer string) {
	t := w.t
	t.Helper()
	request, err := http.NewRequest(method, w.url+target, strings.NewReader(body))
	require.NoError(t, err)
	request.Header.Set(api.IncarnationHeader, w.incarnation)
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)

	conforms := func(content openapi3.Content, text []byte) {
		var value any
		require.NoError(t, json.Unmarshal(text, &value))
		assert.NoError(t, content.Get("application/json").Schema.Value.VisitJSON(value))
	}
	path, _ := routeOf(request.URL.Path)
	operation := w.doc.Paths.Value(path).GetOperation(method)
	described := operation.Responses.Status(response.StatusCode)
	require.NotNil(t, described, "%s %s answered %s", method, path, response.Status)
	w.seen[fmt.Sprint(method, " ", path, " ", response.StatusCode)] = true
	if described.Value.Content == nil {
		assert.Empty(t, text)
	} else {
		assert.Equal(t, "application/json", response.Header.Get("Content-Type"))
		conforms(described.Value.Content, text)
	}

	outcome = strconv.Itoa(response.StatusCode)
	if response.StatusCode < http.StatusBadRequest {
		if operation.RequestBody != nil {
			conforms(operation.RequestBody.Value.Content, []byte(body))
		}
		return outcome, string(text)
	}
	var refusal api.Refusal
	require.NoError(t, json.Unmarshal(text, &refusal))
	assert.Contains(t, *described.Value.Description, "`"+refusal.Error.Code+"`")
	return outcome + " " + refusal.Error.Code, string(text)
}

func (w *witness) expect(want, method, target, body string) string {
	w.t.Helper()
	outcome, answer := w.call(method, target, body)
	assert.Equal(w.t, want, outcome, "%s %s %.200s: %s", method, target, body, answer)
	return answer
}

func TestEveryDescribedAnswerIsGiven(t *testing.T) {
	s := openHandler(t)
	server := httptest.NewServer(s)
	defer server.Close()
	w := &witness{t: t, doc: description(t), url: server.URL, incarnation: s.incarnation, seen: map[string]bool{}}

	// A producer that never answers keeps holds and pulls live.
	ticket := fmt.Sprintf(`{"address": %q, "key": %q}`, silentPeer(t), strings.Repeat("a", 32))
	posts := map[string]string{
		"/v1/offers":  `{"id": "offer%s", "blocks": [-1, 1], "tokens": 20, "skip_tokens": 16}`,
		"/v1/holds":   `{"id": "hold%s", "tickets": [` + ticket + `], "timeout_ms": 600000}`,
		"/v1/watches": `{"id": "watch%s", "hold": "hold"}`,
		"/v1/pulls":   `{"id": "pull%s", "tickets": [` + ticket + `], "blocks": [], "tokens": 0, "timeout_ms": 600000}`,
	}
	postAll := func(want, suffix string) {
		for path, body := range posts {
			w.expect(want, "POST", path, fmt.Sprintf(body, suffix))
		}
	}
	operateAll := func(want string) {
		w.expect(want, "POST", "/v1/reload", "")
		w.expect(want, "POST", "/v1/transports/shm/restart", "")
		w.expect(want, "DELETE", "/v1/drain", "")
	}
	w.expect("200", "POST", "/v1/reload", "")
	w.expect("202", "POST", "/v1/transports/SHM/restart", "")
	assert.Contains(t, w.expect("400 invalid", "POST", "/v1/transports/tcp/restart", ""), "only")
	w.expect("204", "POST", "/v1/drain", "")
	postAll("503 shutdown", "")
	w.expect("204", "DELETE", "/v1/drain", "")

	w.expect("201", "POST", "/v1/offers", `{"id": "offer", "open": true}`)
	w.expect("400 invalid", "PUT", "/v1/offers/offer", `{"open": "yes"}`)
	w.expect("400 invalid", "PUT", "/v1/offers/offer", fmt.Sprintf(posts["/v1/offers"], "2"))
	w.expect("413 too_large", "PUT", "/v1/offers/offer", strings.Repeat(" ", maxBody+1))
	w.expect("204", "PUT", "/v1/offers/offer", `{"blocks": [-1, 1], "tokens": 17, "skip_tokens": 16, "open": true}`)
	w.expect("204", "PUT", "/v1/offers/offer", fmt.Sprintf(posts["/v1/offers"], ""))
	w.expect("409 conflict", "PUT", "/v1/offers/offer", fmt.Sprintf(posts["/v1/offers"], ""))
	w.expect("202", "POST", "/v1/holds", fmt.Sprintf(posts["/v1/holds"], ""))
	w.expect("202", "POST", "/v1/pulls", fmt.Sprintf(posts["/v1/pulls"], ""))
	w.expect("202", "POST", "/v1/watches", fmt.Sprintf(posts["/v1/watches"], ""))
	postAll("409 conflict", "")
	postAll("400 invalid", strings.Repeat("x", 512))
	postAll("413 too_large", strings.Repeat("x", maxBody))
	w.expect("409 conflict", "POST", "/v1/pulls", `{"id": "x", "tickets": [`+ticket+`], "blocks": [1]}`)
	for _, body := range []string{
		`"blocks": [2, 2]`, `"blocks": [8]`, `"blocks": [], "tokens": 0, "skip_tokens": 1`, `"blocks": [2], "tokens": -1`,
		`"blocks": [2], "timeout_ms": -1`, `"blocks": [2], "timeout_ms": 18446744073710`, // in nanoseconds, a little over 2^64
	} {
		w.expect("400 invalid", "POST", "/v1/pulls", `{"id": "x", "tickets": [`+ticket+`], `+body+`}`)
	}
	for _, query := range []string{"after=1", "after=-1", "after=0&after=0", "wait=5", "wait_ms=1s", "after=%zz"} {
		w.expect("400 invalid", "GET", "/v1/events?"+query, "")
	}
	assert.JSONEq(t, `{"events": []}`, w.expect("200", "GET", "/v1/events?wait_ms=1", ""))

	for incarnation, want := range map[string]string{"": "400 invalid", "earlier": "409 restarted"} {
		w.incarnation = incarnation
		postAll(want, "2")
		w.expect(want, "DELETE", "/v1/requests/offer", "")
		w.expect(want, "GET", "/v1/events", "")
		w.expect(want, "GET", "/v1/requests", "")
		w.expect(want, "POST", "/v1/attach", "{}")
		operateAll(want)
		w.expect(want, "POST", "/v1/drain", "")
		assert.Contains(t, w.expect("200", "GET", "/v1/status", ""), `"live":{"offers":1,"holds":1,"pulls":1}`)
	}
	w.incarnation = s.incarnation
	assert.Regexp(t, `{"id":"hold","op":"hold".*{"id":"offer","op":"offer".*{"id":"pull","op":"pull"`, w.expect("200", "GET", "/v1/requests", ""))

	for _, id := range []string{"offer", "hold", "unknown", "offer"} {
		w.expect("204", "DELETE", "/v1/requests/"+id, "")
	}
	assert.Contains(t, w.expect("200", "GET", "/v1/events?after=2", ""), `[{"seq":3,"id":"hold","op":"pull","status":"failed"`)

	// Two ids are live: the pull's, and the hold's until its event is acknowledged.
	for i := range 65536 - 2 {
		_, err := s.host.Offer(host.Offer{ID: strconv.Itoa(i), Blocks: []int{1}, Tokens: 1})
		require.NoError(t, err)
	}
	postAll("429 busy", "2")
	w.expect("200", "GET", "/v1/events?after=3", "")
	w.expect("202", "POST", "/v1/holds", fmt.Sprintf(posts["/v1/holds"], "2"))

	w.expect("413 too_large", "POST", "/v1/attach", strings.Repeat(" ", maxBody+1))
	w.expect("201", "POST", "/v1/attach", `{"name": "an engine"}`)
	http.DefaultClient.CloseIdleConnections() // one of them is no longer for calls

	ended, end := context.WithCancel(t.Context())
	end()
	s.host.Drain(ended)
	postAll("503 shutdown", "3")
	operateAll("503 shutdown")
	w.expect("503 shutdown", "POST", "/v1/attach", "{}")
	assert.JSONEq(t, `{"events": []}`, w.expect("200", "GET", "/v1/events?after=65539&wait_ms=600000", ""))

	// No call is known to meet a bug, so an answer that cannot be encoded stands in for one.
	buggy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, func() {}) }))
	defer buggy.Close()
	w.url = buggy.URL
	for _, r := range routes {
		w.expect("500 internal", r.method, r.path, "")
	}

	for path, item := range w.doc.Paths.Map() {
		for method, operation := range item.Operations() {
			for status := range operation.Responses.Map() {
				if answer := method + " " + path + " " + status; answer != "PUT /v1/offers/{id} 429" { // which takes 16 million blocks
					assert.Contains(t, w.seen, answer)
				}
			}
		}
	}
}
