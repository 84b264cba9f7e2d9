package fileserver

import (
	"slices"
	"strings"
)

// setting is a variable in a git config file. The key is in lower case and leaves out a quoted subsection.
type setting struct{ key, value string }

// parseGitConfig returns the variables that have a value. It must find every value that any version of git finds, so it
// continues past syntax errors. FuzzGitConfig compares it with git.
func parseGitConfig(text string) (settings []setting) {
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n")
	var section string
	for {
		text = strings.TrimLeft(text, " \t\r\n")
		if text == "" {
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
		key := strings.ToLower(section + "." + strings.TrimSpace(text[:end]))
		value, rest := cutValue(text[end+1:], false)
		beforeGit245, _ := cutValue(text[end+1:], true)
		for _, value := range slices.Compact([]string{untilNUL(value), untilNUL(beforeGit245)}) {
			if value != "" {
				settings = append(settings, setting{untilNUL(key), value})
			}
		}
		text = rest
	}
}

// untilNUL cuts a string at its first NUL, because git holds keys and values in C strings.
func untilNUL(text string) string {
	text, _, _ = strings.Cut(text, "\x00")
	return text
}

// cutSection parses a section header after its "[", and returns the section's name and the remaining text.
func cutSection(text string) (name, rest string) {
	var subsection []byte
	quoted := false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\\' && i+1 < len(text):
			i++
			subsection = append(subsection, text[i])
		case c == '"':
			quoted = !quoted
		case c == '\n', c == ']' && !quoted:
			name = text[:strings.IndexAny(text, " \t\r]\n")]
			// A NUL ends the whole key, so git takes the end of the subsection for the name of each variable.
			if cut := untilNUL(string(subsection)); len(cut) < len(subsection) {
				name += "." + cut[strings.LastIndex(cut, ".")+1:] + "\x00"
			}
			return name, text[i+1:]
		case quoted:
			subsection = append(subsection, c)
		}
	}
	return "", ""
}

var gitEscapes = map[byte]string{'\n': "", 'n': "\n", 't': "\t", 'b': "\b", '\\': `\`, '"': `"`}

// cutValue parses a value after its "=". With asSpaces, unquoted white space inside the value becomes spaces.
func cutValue(text string, asSpaces bool) (value, rest string) {
	var out []byte
	quoted, kept := false, 0 // kept is the length of out without trailing white space
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '\n', !quoted && (c == '#' || c == ';'):
			_, rest, _ = strings.Cut(text[i:], "\n")
			return string(out[:kept]), rest
		case !quoted && (c == ' ' || c == '\t' || c == '\r'):
			if asSpaces {
				c = ' '
			}
			if len(out) > 0 {
				out = append(out, c)
			}
			continue
		case c == '"':
			quoted = !quoted
		case c == '\\':
			i++
			if i < len(text) {
				out = append(out, gitEscapes[text[i]]...)
			}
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
