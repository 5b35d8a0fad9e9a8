package sidecar

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/kvhaul/kvhaul/internal/sidecar/api"
	"github.com/kvhaul/kvhaul/internal/text/spelling"
)

// These are the host's limits, kept here too so that a body of empty objects is not expanded.
const maxTickets, maxGroups = 1024, 1024

// decodeMessage fills a struct from a JSON body. A field is required unless its tag has an option.
//
// It walks the fields itself because json.Unmarshal, whatever its options, accepts mistakes that
// could move the wrong bytes: a field that is missing, repeated or in another letter case, a null
// that becomes block 0, and an id whose invalid characters it replaces.
func decodeMessage(body []byte, into any) error {
	if !utf8.Valid(body) {
		return invalidf("the body is not UTF-8")
	}
	if !json.Valid(body) {
		return invalidf("the body is not JSON: %v", json.Unmarshal(body, new(struct{})))
	}
	return decodeObject("", bytes.TrimSpace(body), reflect.ValueOf(into).Elem())
}

// decodeObject takes valid JSON, as do the functions below. For errors, prefix is the object's path,
// such as "tickets[0].", and is empty for the body itself.
func decodeObject(prefix string, text []byte, into reflect.Value) error {
	var names []string
	required := map[string]bool{}
	for field := range into.Type().Fields() {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		names, required[name] = append(names, name), options == ""
	}

	if text[0] != '{' {
		return invalidf("%s must be an object with the fields %s", objectName(prefix), strings.Join(names, ", "))
	}
	given := map[string]bool{}
	for name, value := range members(text) {
		i := slices.Index(names, name)
		if i < 0 && into.Type() == reflect.TypeFor[api.Ticket]() { // a newer producer may have added it
			continue
		} else if i < 0 {
			return unknownField(prefix, name, names)
		}
		if given[name] {
			return invalidf("%s%s is given twice", prefix, name)
		}
		given[name] = true
		if err := decodeField(prefix+name, value, into.Field(i).Addr().Interface(), required[name]); err != nil {
			return err
		}
	}
	for _, name := range names {
		if required[name] && !given[name] {
			return invalidf("%s%s is required", prefix, name)
		}
	}
	return nil
}

func objectName(prefix string) string {
	if prefix == "" {
		return "the body"
	}
	return strings.TrimSuffix(prefix, ".")
}

func unknownField(prefix, name string, names []string) error {
	advice := "the fields are " + strings.Join(names, ", ")
	if nearest := spelling.Nearest(name, names); nearest != "" {
		advice = "did you mean " + nearest + "?"
	}
	return invalidf("%s has the unknown field %.100q: %s", objectName(prefix), name, advice)
}

func decodeField(name string, value []byte, into any, required bool) (err error) {
	if _, isBlocks := into.(*[]int); string(value) == "null" && isBlocks {
		value = []byte("[]") // some encoders write an empty list so
	} else if string(value) == "null" && !required {
		return nil
	}
	switch field := into.(type) {
	case *string:
		*field, err = decodeString(name, value)
	case *bool:
		if json.Unmarshal(value, field) != nil {
			err = invalidf("%s is %.40s, and must be true or false", name, value)
		}
	case *int:
		*field, err = decodeNumber(name, value)
	case **int:
		*field = new(int)
		**field, err = decodeNumber(name, value)
	case *[]int:
		*field, err = decodeBlocks(name, value)
	case *[]api.Ticket:
		*field, err = decodeTickets(name, value)
	case *map[string]api.Extent:
		*field, err = decodeGroups(name, value)
	default:
		err = fmt.Errorf("%s has the type %T, which cannot be decoded", name, into)
	}
	return err
}

// validEscapes matches every escape in a JSON string except an unpaired surrogate.
var validEscapes = regexp.MustCompile(`(?i)\\(ud[89ab]..\\ud[c-f]..|u[^d]|ud[0-7]|[^u])`)

func decodeString(name string, value []byte) (s string, err error) {
	if value[0] != '"' || json.Unmarshal(value, &s) != nil {
		return "", invalidf("%s must be a string", name)
	}
	if strings.ContainsRune(s, utf8.RuneError) && bytes.ContainsRune(validEscapes.ReplaceAll(value, nil), '\\') {
		return "", invalidf("%s has half of a surrogate pair", name)
	}
	return s, nil
}

func decodeNumber(name string, value []byte) (int, error) {
	n, ok := wholeNumber(value)
	if !ok {
		return 0, invalidf("%s is %.40s, and must be a whole number", name, value)
	}
	return n, nil
}

// wholeNumber also takes 1500.0, which is what seconds times 1000 comes to in many languages.
func wholeNumber(value []byte) (int, bool) {
	if n, err := strconv.Atoi(string(value)); err == nil {
		return n, true
	}
	f, err := strconv.ParseFloat(string(value), 64)
	return int(f), err == nil && f == math.Trunc(f) && math.Abs(f) < 1<<53
}

// decodeBlocks splits the list at commas. That is safe: an entry that itself holds a comma is not
// a number, and neither is its first part.
func decodeBlocks(name string, value []byte) ([]int, error) {
	if value[0] != '[' {
		return nil, invalidf("%s must be a list of block numbers", name)
	}
	entries := bytes.TrimSpace(value[1 : len(value)-1])
	if len(entries) == 0 {
		return []int{}, nil
	}
	blocks := make([]int, 0, 1+bytes.Count(entries, []byte(",")))
	for entry := range bytes.SplitSeq(entries, []byte(",")) {
		block, ok := wholeNumber(bytes.TrimSpace(entry))
		if !ok {
			return nil, invalidf("%s[%d] must be a block number, or -1 for none", name, len(blocks))
		}
		blocks = append(blocks, block)
	}
	return blocks, nil
}

func decodeTickets(name string, value []byte) ([]api.Ticket, error) {
	if value[0] != '[' {
		return nil, invalidf("%s must be a list, with a ticket from each of the producer's ranks", name)
	}
	tickets := []api.Ticket{}
	for entry := range elements(value) {
		if len(tickets) == maxTickets {
			return nil, invalidf("%s has more than %d entries", name, maxTickets)
		}
		var ticket api.Ticket
		if err := decodeObject(fmt.Sprintf("%s[%d].", name, len(tickets)), entry, reflect.ValueOf(&ticket).Elem()); err != nil {
			return nil, err
		}
		tickets = append(tickets, ticket)
	}
	return tickets, nil
}

func decodeGroups(name string, value []byte) (map[string]api.Extent, error) {
	if value[0] != '{' {
		return nil, invalidf("%s must be an object with a member for each group, by its name", name)
	}
	groups := map[string]api.Extent{}
	for group, member := range members(value) {
		if _, repeated := groups[group]; repeated {
			return nil, invalidf("%s has %.80q twice", name, group)
		} else if len(groups) == maxGroups {
			return nil, invalidf("%s has more than %d members", name, maxGroups)
		}
		var extent api.Extent
		if err := decodeObject(fmt.Sprintf("%s[%.80q].", name, group), member, reflect.ValueOf(&extent).Elem()); err != nil {
			return nil, err
		}
		groups[group] = extent
	}
	return groups, nil
}
