package bench

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// hashTokens is how many tokens one of a trace's hash_ids stands for.
	hashTokens   = 512
	maxTraceLine = 4 << 20
)

// ReadTrace reads a trace in Mooncake's format, and returns its first count requests. Each skips
// the prefix that earlier ones have brought. Every line is checked, also those after the last one used.
func ReadTrace(r io.Reader, count int) ([]Request, error) {
	lines := bufio.NewScanner(transform.NewReader(r, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxTraceLine)
	var requests []Request
	seen := map[string]bool{}
	number := 1
	for ; lines.Scan(); number++ {
		// Files that were joined have a byte order mark at the start of each.
		line := bytes.TrimSpace(bytes.TrimPrefix(lines.Bytes(), []byte("\ufeff")))
		if len(line) == 0 {
			continue
		}
		tokens, hashes, err := parseTraceLine(line)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
		if len(requests) == count {
			continue
		}
		known := 0
		for known < len(hashes) && seen[hashes[known]] {
			known++
		}
		for _, hash := range hashes[known:] {
			seen[hash] = true
		}
		requests = append(requests, Request{Skip: min(known*hashTokens, tokens), Tokens: tokens})
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return nil, fmt.Errorf("line %d: it is longer than %d bytes", number, maxTraceLine)
	case err != nil:
		return nil, fmt.Errorf("line %d: %w", number, err)
	case len(requests) == 0:
		return nil, errors.New("there is no request in it")
	}
	return requests, nil
}

func parseTraceLine(line []byte) (tokens int, hashes []string, err error) {
	var fields struct {
		Length json.RawMessage `json:"input_length"`
		Hashes json.RawMessage `json:"hash_ids"`
	}
	if line[0] != '{' {
		return 0, nil, fmt.Errorf(`%.40q is not one JSON object: a trace has one on each line, such as {"input_length": 600, "hash_ids": [0, 1]}`, line)
	}
	if bytes.Contains(line, []byte("}\r{")) {
		return 0, nil, errors.New("its lines end in CR alone: save it with LF or CRLF")
	}
	if err := json.Unmarshal(line, &fields); err != nil {
		return 0, nil, fmt.Errorf("it is not one JSON object on one line: %w", err)
	}
	if fields.Length == nil || fields.Hashes == nil {
		return 0, nil, errors.New("a request needs both input_length and hash_ids")
	}

	length, err := strconv.ParseFloat(scalar(fields.Length), 64)
	if err != nil || length != math.Trunc(length) || length < 1 || length > MaxTokens {
		return 0, nil, fmt.Errorf("input_length is %.40s, and must be a whole number from 1 to %d", fields.Length, MaxTokens)
	}
	tokens = int(length)

	var ids []json.RawMessage
	if err := json.Unmarshal(fields.Hashes, &ids); err != nil || ids == nil {
		return 0, nil, fmt.Errorf("hash_ids is %.40s, and must be a list", fields.Hashes)
	}
	for _, id := range ids {
		if !strings.ContainsRune(`"-0123456789`, rune(id[0])) {
			return 0, nil, fmt.Errorf("hash_ids has %.40s, and must have only numbers or strings", id)
		}
		hashes = append(hashes, scalar(id))
	}
	// With an id for fewer tokens than we think, every shared prefix would come out too long.
	if len(hashes) > (tokens+hashTokens-1)/hashTokens+1 {
		return 0, nil, fmt.Errorf("there are %d hash_ids for %d tokens, and each must stand for %d", len(hashes), tokens, hashTokens)
	}
	return tokens, hashes, nil
}

// scalar returns one spelling for 7, 7.0 and "7". It is text because hashes may have 64 bits or more.
func scalar(value json.RawMessage) string {
	return strings.TrimSuffix(strings.Trim(string(value), `"`), ".0")
}
