package vm

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestTimeoutIsExtendedOnlyWhileFilesAreWrittenBack(t *testing.T) {
	const timeout, never = 10 * time.Second, time.Hour
	for name, c := range map[string]struct {
		extension, progressUntil, doneAt time.Duration
		detaining                        bool
		// The wait ends at most half a timeout after want.
		want time.Duration
	}{
		"an answer":                {extension: time.Minute, doneAt: time.Second, want: time.Second},
		"no progress":              {extension: time.Minute, doneAt: never, want: timeout},
		"an answer after progress": {extension: time.Minute, progressUntil: never, doneAt: time.Minute, want: time.Minute},
		"progress that stops": {
			extension: time.Minute, progressUntil: 30 * time.Second, doneAt: never, want: 30 * time.Second,
		},
		"progress without end":           {extension: time.Minute, progressUntil: never, doneAt: never, want: timeout + 2*time.Minute},
		"a call that writes no file":     {progressUntil: never, doneAt: never, want: timeout},
		"a guest that is being detained": {extension: time.Minute, progressUntil: never, doneAt: never, detaining: true, want: timeout},
	} {
		synctest.Test(t, func(t *testing.T) {
			m, began, done := &Machine{}, time.Now(), make(chan struct{})
			m.options.Node.DeadlineFactor = 2
			m.options.Progress = func() uint64 { return 1 + uint64(min(time.Since(began), c.progressUntil)) }
			if c.detaining {
				m.detaining.Add(1)
			}
			defer time.AfterFunc(c.doneAt, func() { close(done) }).Stop()
			timedOut := m.TimesOut(done, timeout, c.extension)
			if took := time.Since(began); timedOut != (c.doneAt == never) || took < c.want || took > c.want+timeout/2 {
				t.Errorf("%s: got %t after %s of the test's own clock", name, timedOut, took)
			}
		})
	}
}
