package policy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/agentvm/agentvm/internal/sys/suggest"
)

// lineError is an error with its line number in the file.
type lineError struct {
	line int
	err  error
}

func (e lineError) Error() string { return fmt.Sprintf("line %d: %v", e.line, e.err) }

// at adds n's line number to an error, unless a nested node has already added a line number.
func at(n *yaml.Node, err error) error {
	if _, placed := errors.AsType[lineError](err); err == nil || placed {
		return err
	}
	return lineError{n.Line, err}
}

// needsQuotes matches a value that YAML would take for an alias or a list.
const needsQuotes = `^[^#"']*(?:- |[\[,]|: )\s*(\*[^\s,\]]*|\[[0-9a-fA-F:]+(?:/\d+)?\][/:]\S*)`

func parseYAML(content []byte) (*yaml.Node, error) {
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	var document, second yaml.Node
	err := decoder.Decode(&document)
	if err == nil {
		if err = decoder.Decode(&second); err == io.EOF || err == nil && second.Content[0].Tag == "!!null" {
			return document.Content[0], nil
		} else if err == nil {
			return nil, at(&second, errors.New("a policy is one YAML document, and a second begins here"))
		}
	}
	if err == io.EOF {
		return nil, errors.New("it is empty: start it with `version: 1`")
	}
	unquoted := regexp.MustCompile(needsQuotes)
	for i, line := range strings.Split(string(content), "\n") {
		var fault string
		switch match := unquoted.FindStringSubmatch(line); {
		case match != nil:
			fault = fmt.Sprintf("YAML needs quotes around this: %q", match[1])
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			fault = "it is indented with a tab, and YAML needs spaces"
		case strings.Contains(line, "\u00a0"):
			fault = "it has a no-break space, as text that was copied from a page often does"
		case strings.HasPrefix(line, "```"):
			fault = "remove the Markdown fence"
		default:
			continue
		}
		return nil, lineError{i + 1, errors.New(fault)}
	}
	return nil, errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// reader parses and stores the value of one key.
type reader = func(*yaml.Node) error

// pairs calls each for the entries of a mapping.
func pairs(n *yaml.Node, each func(key string, value *yaml.Node) error) error {
	n = resolve(n)
	if n.Tag == "!!null" {
		return nil
	}
	if n.Kind != yaml.MappingNode {
		return at(n, errors.New("want `key: value` pairs here"))
	}
	seen := map[string]bool{}
	for i := 0; i < len(n.Content); i += 2 {
		key := n.Content[i]
		if seen[key.Value] {
			return at(key, fmt.Errorf("%q appears twice", key.Value))
		}
		seen[key.Value] = true
		if err := each(key.Value, n.Content[i+1]); err != nil {
			return at(key, err)
		}
	}
	return nil
}

// fields reads a mapping whose keys are known.
func fields(n *yaml.Node, readers map[string]reader) error {
	return pairs(n, func(key string, value *yaml.Node) error {
		if read := readers[key]; read != nil {
			return read(value)
		}
		return fmt.Errorf("unknown key %q; the nearest is %q", key, suggest.Nearest(key, slices.Sorted(maps.Keys(readers))))
	})
}

// list reads a sequence, and takes a lone value as a sequence of one.
func list(each reader) reader {
	return func(n *yaml.Node) error {
		items := []*yaml.Node{n}
		if value := resolve(n); value.Kind == yaml.SequenceNode || value.Tag == "!!null" {
			items = value.Content
		}
		for _, item := range items {
			if err := each(item); err != nil {
				return at(item, err)
			}
		}
		return nil
	}
}

// text reads a scalar value, which must not be empty.
func text(use func(value string, line int) error) reader {
	return func(n *yaml.Node) error {
		switch value := resolve(n); {
		case value.Kind != yaml.ScalarNode:
			return at(n, errors.New("want a single value here; write a port without a space, as in example.com:443"))
		case value.Tag == "!!null" || strings.TrimSpace(value.Value) == "":
			return at(n, errors.New("a value is missing"))
		default:
			return at(n, use(strings.TrimSpace(value.Value), n.Line))
		}
	}
}

// into stores a value that clean accepts.
func into[T any](field *T, clean func(string) (T, error)) reader {
	return text(func(value string, _ int) (err error) {
		*field, err = clean(value)
		return err
	})
}

// allInto stores a list of such values.
func allInto(field *[]string, clean func(string) (string, error)) reader {
	return list(text(func(value string, _ int) error {
		value, err := clean(value)
		*field = append(*field, value)
		return err
	}))
}
