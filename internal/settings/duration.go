package settings

import (
	"fmt"
	"strings"
	"time"
)

// Duration is a time of a second or more, written as 90s or 1h30m. Zero is written "off".
type Duration time.Duration

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Duration) UnmarshalText(text []byte) error {
	spelled := strings.TrimSpace(string(text))
	parsed, err := time.ParseDuration(spelled)
	if spelled != "off" && (err != nil || parsed < time.Second) {
		return fmt.Errorf("%q is neither off nor a time of a second or more, such as 90s or 8h", text)
	}
	*d = Duration(parsed)
	return nil
}

func (d Duration) String() string { return time.Duration(d).String() }
