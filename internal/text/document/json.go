package document

import (
	"bytes"
	"encoding/json"
	"fmt"

	"go.yaml.in/yaml/v3"
)

// fromJSON builds the tree that the YAML parser would, from valid JSON.
func fromJSON(text []byte) (*yaml.Node, *Error) {
	tokens := json.NewDecoder(bytes.NewReader(text))
	tokens.UseNumber()
	top := &yaml.Node{}
	open := []*yaml.Node{top}
	line, counted := 1, int64(0)
	for len(top.Content) == 0 || len(open) > 1 {
		token, err := tokens.Token()
		if err != nil {
			return nil, &Error{line, err.Error()}
		}
		line += bytes.Count(text[counted:tokens.InputOffset()], []byte("\n"))
		counted = tokens.InputOffset()

		n := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Line: line}
		switch token {
		case json.Delim('}'), json.Delim(']'):
			open = open[:len(open)-1]
			continue
		case json.Delim('{'):
			n.Kind, n.Tag = yaml.MappingNode, "!!map"
		case json.Delim('['):
			n.Kind, n.Tag = yaml.SequenceNode, "!!seq"
		case nil:
			n.Tag, n.Value = "!!null", "null"
		default:
			n.Value = fmt.Sprint(token)
			if _, quoted := token.(string); !quoted {
				n.Tag = "" // resolved from the value
			}
		}
		parent := open[len(open)-1]
		parent.Content = append(parent.Content, n)
		if n.Kind != yaml.ScalarNode {
			open = append(open, n)
		}
	}
	return top.Content[0], nil
}
