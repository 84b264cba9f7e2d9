package driver

import (
	"strings"
	"testing"
)

func TestLikelyCause(t *testing.T) {
	for output, want := range map[string]string{
		"":                              "it printed nothing",
		"a|b|c":                         "b; c",
		"a|qemu: Error here|b|c":        "qemu: Error here",
		"agent: no root|Kernel panic|b": "agent: no root",
		"[1] error_code|[2] Oops: int3|[3] RIP: 0010:first|[4] RIP: 0010:second|[5] Kernel panic": "[2] Oops: int3; [3] RIP: 0010:first; [5] Kernel panic",
		"[1] Internal error: Oops|[2] pc : first|[3] Kernel panic: Oops":                          "[1] Internal error: Oops; [2] pc : first; [3] Kernel panic: Oops",
	} {
		if got := likelyCause(strings.FieldsFunc(output, func(r rune) bool { return r == '|' })); got != want {
			t.Errorf("%q: got %q, want %q", output, got, want)
		}
	}
}
