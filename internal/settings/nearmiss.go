package settings

import (
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/agentvm/agentvm/internal/sys/suggest"
)

// UsagePrefix starts each annotation that becomes a label in usage records.
const UsagePrefix = "agentvm/usage."

var usageKey = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`(?i)^(?:io\.)?agentvm(?:\.io)?[./]usage[./](.+)`) })

// meantAnnotation returns the valid key that the author of an unknown one must have meant, or nothing if the key is
// someone else's. A policy under a mistyped key would otherwise be ignored, and the container would get the default.
func meantAnnotation(key string, valid []string) string {
	typed := strings.ToLower(strings.TrimSpace(key))
	if strings.HasPrefix(key, UsagePrefix) {
		return ""
	}
	if strings.Contains(typed, "usage") {
		if match := usageKey().FindStringSubmatch(key); match != nil {
			return UsagePrefix + match[1]
		}
	}
	if strings.HasPrefix(typed, annotationPrefix) {
		return suggest.Nearest(typed, valid)
	}
	// Without punctuation and the words that surround ours in a domain or a runtime's name, it is "agentvm" and a name.
	words := strings.FieldsFunc(typed, func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) })
	words = slices.DeleteFunc(words, func(word string) bool {
		return slices.Contains([]string{"io", "oi", "com", "org", "dev", "containerd", "v2"}, word)
	})
	for split := 1; split <= 2 && split < len(words); split++ {
		if !suggest.IsTypo(strings.Join(words[:split], ""), "agentvm") {
			continue
		}
		name := strings.Join(words[split:], "-")
		if nearest := suggest.Nearest(annotationPrefix+name, valid); suggest.IsTypo(name, strings.TrimPrefix(nearest, annotationPrefix)) {
			return nearest
		}
	}
	return ""
}
