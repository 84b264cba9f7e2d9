package cli

import (
	"testing"
	"time"
)

func TestUntilIsInTheFuture(t *testing.T) {
	now := time.Date(2030, 1, 2, 0, 0, 0, 0, time.UTC)
	for text, want := range map[string]time.Duration{
		"90s": 90 * time.Second, "2030-01-02T03:00:00+01:00": 2 * time.Hour, "90": 0, "": 0, "-1s": 0, "2029-01-01T00:00:00Z": 0,
	} {
		if at, err := parseFuture(text, now); (err != nil) != (want == 0) || err == nil && at.Sub(now) != want {
			t.Errorf("%q gives %v, %v", text, at, err)
		}
	}
}
