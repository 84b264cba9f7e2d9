package settings

import (
	"bytes"
	"encoding"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"unicode"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/agentvm/agentvm/internal/sys/suggest"
)

// DecodeTOML reads a settings file into the struct that into points to, and then calls check. Errors name the file, the
// line and the key, and say what is expected there. An error from check gets the line of the first key that it mentions.
func DecodeTOML(name string, content []byte, into any, check func() error) error {
	if bytes.HasPrefix(content, []byte("\xff\xfe")) || bytes.HasPrefix(content, []byte("\xfe\xff")) {
		return fmt.Errorf("%s is UTF-16: save it as UTF-8", name)
	}
	content = bytes.TrimPrefix(content, []byte("\xef\xbb\xbf"))
	var values map[string]any
	if err := toml.Unmarshal(content, &values); err != nil {
		return syntaxError(name, content, err)
	}
	f := tomlFile{name: name, lines: keyLines(content), root: reflect.TypeOf(into).Elem()}
	if err := f.checkValue("", values, f.root); err != nil {
		return err
	}
	if err := toml.Unmarshal(content, into); err != nil {
		return syntaxError(name, content, err)
	}
	if err := check(); err != nil {
		return f.errorAt(f.keyIn(err.Error()), err)
	}
	return nil
}

func syntaxError(name string, content []byte, err error) error {
	message := strings.TrimPrefix(err.Error(), "toml: ")
	syntax, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: %s", name, message)
	}
	line, _ := syntax.Position()
	if lines := strings.Split(string(content), "\n"); line >= 1 && line <= len(lines) {
		key, value, _ := strings.Cut(lines[line-1], "=")
		if value = strings.TrimSpace(value); isBareText(value) && !strings.Contains(message, "already") {
			message = fmt.Sprintf("%s has a value that TOML cannot read (%s); text needs straight double quotes", strings.TrimSpace(key), message)
		}
	}
	return fmt.Errorf("%s, line %d: %s", name, line, message)
}

func isBareText(value string) bool { return value != "" && !strings.ContainsAny(value[:1], `"'[{`) }

// tomlFile is a file with valid syntax.
type tomlFile struct {
	name string
	// lines has the line on which each dotted key, and each table above it, first appears.
	lines map[string]int
	root  reflect.Type
}

func (f tomlFile) errorAt(key string, err error) error {
	if line, ok := f.lines[key]; ok {
		return fmt.Errorf("%s, line %d: %w", f.name, line, err)
	}
	return fmt.Errorf("%s: %w", f.name, err)
}

// keyIn returns the first word of a message that is a key in the file, or nothing.
func (f tomlFile) keyIn(message string) string {
	for word := range strings.FieldsSeq(message) {
		if word = strings.TrimFunc(word, unicode.IsPunct); f.lines[word] > 0 {
			return word
		}
	}
	return ""
}

func joinKey(table, key string) string { return strings.TrimPrefix(table+"."+key, ".") }

// keyLines takes content with valid syntax.
func keyLines(content []byte) map[string]int {
	lines := map[string]int{}
	var parser unstable.Parser
	var visit func(table string, node *unstable.Node) string
	visit = func(key string, node *unstable.Node) string {
		for parts := node.Key(); parts.Next(); {
			if key = joinKey(key, string(parts.Node().Data)); lines[key] == 0 {
				lines[key] = parser.Shape(parts.Node().Raw).Start.Line
			}
		}
		if node.Kind == unstable.KeyValue && node.Value().Kind == unstable.InlineTable {
			for entries := node.Value().Children(); entries.Next(); {
				visit(key, entries.Node())
			}
		}
		return key
	}
	parser.Reset(content)
	for table := ""; parser.NextExpression(); {
		if node := parser.Expression(); node.Kind == unstable.KeyValue {
			visit(table, node)
		} else {
			table = visit("", node)
		}
	}
	return lines
}

// checkValue returns an error unless value, which is at key in the file, can be read as a want.
func (f tomlFile) checkValue(key string, value any, want reflect.Type) error {
	if want.Kind() == reflect.Pointer {
		want = want.Elem()
	}
	table, isTable := value.(map[string]any)
	list, isList := value.([]any)
	_, isText := reflect.New(want).Interface().(encoding.TextUnmarshaler)
	switch {
	case isTable && !isText && (want.Kind() == reflect.Struct || want.Kind() == reflect.Map):
		return f.checkTable(key, table, want)
	case isList && want.Kind() == reflect.Slice:
		for _, item := range list {
			if !fits(item, want.Elem()) {
				return f.errorAt(key, fmt.Errorf("%s contains %s, but each item must be %s", key, describeValue(item), describeType(want.Elem())))
			}
		}
	case !fits(value, want):
		return f.errorAt(key, fmt.Errorf("%s is %s, but must be %s", key, describeValue(value), describeType(want)))
	}
	return nil
}

func (f tomlFile) checkTable(table string, values map[string]any, want reflect.Type) error {
	inFileOrder := func(a, b string) int { return f.lines[joinKey(table, a)] - f.lines[joinKey(table, b)] }
	for _, name := range slices.SortedStableFunc(slices.Values(slices.Sorted(maps.Keys(values))), inFileOrder) {
		key := joinKey(table, name)
		member := memberType(want, name)
		if member == nil {
			return f.errorAt(key, fmt.Errorf("unknown setting %q; the nearest is %q", key, suggest.Nearest(key, KeysOf(f.root, ""))))
		}
		if err := f.checkValue(key, values[name], member); err != nil {
			return err
		}
	}
	return nil
}

// memberType is nil for a name that a struct lacks. Like the decoder, it ignores case.
func memberType(table reflect.Type, name string) reflect.Type {
	if table.Kind() == reflect.Map {
		return table.Elem()
	}
	for field := range table.Fields() {
		if strings.EqualFold(field.Tag.Get("toml"), name) {
			return field.Type
		}
	}
	return nil
}

// KeysOf lists the dotted keys of a settings struct, each after prefix. NAME stands for a key of the user's choice.
func KeysOf(table reflect.Type, prefix string) (names []string) {
	for field := range table.Fields() {
		name := prefix + field.Tag.Get("toml")
		names = append(names, name)
		switch t := field.Type; {
		case t.Kind() == reflect.Struct:
			names = append(names, KeysOf(t, name+".")...)
		case t.Kind() == reflect.Map && t.Elem().Kind() == reflect.Struct:
			names = append(names, KeysOf(t.Elem(), name+".NAME.")...)
		}
	}
	return names
}

// fits reports whether a single value can be read as a want. A size or a time may be a bare number, which the file's own
// check then judges.
func fits(value any, want reflect.Type) bool {
	kind := want.Kind()
	switch value := value.(type) {
	case string:
		if reader, ok := reflect.New(want).Interface().(encoding.TextUnmarshaler); ok {
			return value != "" && reader.UnmarshalText([]byte(value)) == nil
		}
		return kind == reflect.String
	case int64:
		return kind == reflect.Int || kind == reflect.Int64 || kind == reflect.Float64
	case float64:
		return kind == reflect.Float64
	case bool:
		return kind == reflect.Bool
	}
	return false
}

func describeValue(value any) string {
	switch value := value.(type) {
	case string:
		return fmt.Sprintf("the text %q", value)
	case float64:
		return fmt.Sprintf("the decimal number %v", value)
	case []any:
		return "a list"
	case map[string]any:
		return "a table"
	}
	return fmt.Sprint(value)
}

func describeType(t reflect.Type) string {
	switch t {
	case reflect.TypeFor[Size]():
		return `a size, such as "512Mi" or "10Gi"`
	case reflect.TypeFor[Duration]():
		return `"off" or a time of a second or more, such as "90s" or "8h"`
	case reflect.TypeFor[netip.Prefix]():
		return `a range of addresses, such as "10.96.0.0/16"`
	case reflect.TypeFor[netip.Addr]():
		return `an IP address, such as "10.96.0.10"`
	}
	switch t.Kind() {
	case reflect.String:
		return "text in quotes"
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Int, reflect.Int64:
		return "a whole number, without quotes"
	case reflect.Float64:
		return "a number, without quotes"
	case reflect.Slice:
		return "a list in square brackets, with each item " + describeType(t.Elem())
	}
	return "a table"
}
