package shim

import (
	"strings"
	"testing"
)

func TestStatsFromTheGuestsFiles(t *testing.T) {
	m := parseStats(map[string]string{
		"cpu.stat": "usage_usec 12\nnew_in_linux 1\npsi 5\n", "memory.stat": "anon 3\ninactive_file junk\nusage 99\n",
		"memory.current": "4\n", "memory.max": "max\n", "pids.current": strings.Repeat("x", 100),
	}, 1000)
	if m.CPU.UsageUsec != 12 || m.Memory.Anon != 3 || m.Memory.InactiveFile != 0 || m.Memory.Usage != 4 || m.Memory.UsageLimit != 1000 || m.Pids.Current != 0 {
		t.Errorf("got %v", m)
	}
}

func FuzzStats(f *testing.F) {
	for _, seed := range []string{"max", "-1", "usage_limit 99999\n", "psi 1\nanon\n 5\n\xff 3"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, content string) {
		files := map[string]string{"cpu.stat": content, "memory.stat": content, "memory.events": content, "memory.max": content}
		if m := parseStats(files, 1000); m.Memory.UsageLimit > 1000 {
			t.Errorf("the guest raised its limit to %d", m.Memory.UsageLimit)
		}
	})
}
