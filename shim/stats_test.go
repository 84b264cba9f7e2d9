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
