package fileserver

import (
	"slices"
	"strings"
)

// setting is a variable of a git config file. Its key is in lower case, and leaves out any subsection.
type setting struct{ key, value string }

// parseGitConfig returns the variables that have a value. It reads on past what git would reject.
func parseGitConfig(text string) (settings []setting) {
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
	var section string
	for {
		if text = strings.TrimLeft(text, " \t\r\n"); text == "" {
			return settings
		}
		if text[0] == '[' {
			section, text = cutSection(text[1:])
			continue
		}
		end := strings.IndexAny(text, "=#;\n")
		if end < 0 || text[end] != '=' {
			_, text, _ = strings.Cut(text, "\n")
			continue
		}
		s := setting{key: strings.ToLower(section + "." + strings.TrimSpace(text[:end]))}
		if s.value, text = cutValue(text[end+1:]); s.value != "" {
			settings = append(settings, s)
		}
	}
}

func cutSection(text string) (name, rest string) {
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case c == '\n', c == ']' && !quoted:
			return text[:strings.IndexAny(text, " \t]\n")], text[i+1:]
		}
	}
	return "", ""
}

var gitEscapes = map[byte]string{'\n': "", 'n': "\n", 't': "\t", 'b': "\b", '\\': `\`, '"': `"`}

func cutValue(text string) (value, rest string) {
	var out []byte
	quoted, kept := false, 0 // kept leaves out the spaces at the end
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n', !quoted && (c == '#' || c == ';'):
			_, rest, _ = strings.Cut(text[i:], "\n")
			return string(out[:kept]), rest
		case !quoted && (c == ' ' || c == '\t' || c == '\r'):
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\' && i+1 < len(text):
			i++
			out = append(out, gitEscapes[text[i]]...)
		default:
			out = append(out, c)
		}
		kept = len(out)
	}
	return string(out[:kept]), ""
}

func isBoolean(value string) bool {
	return slices.Contains([]string{"true", "false", "yes", "no", "on", "off", "1", "0"}, strings.ToLower(value))
}
