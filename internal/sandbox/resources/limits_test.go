package resources

import (
	"testing"

	"github.com/agentvm/agentvm/internal/vm/driver"
)

func TestPodMemory(t *testing.T) {
	for name, c := range map[string]struct{ limits, outer, vm, want int64 }{
		"no limit on the host":     {1024, 0, 2048, 0},
		"the overhead is enough":   {1024, 1280, 2048, 1024},
		"the VM outgrows it":       {8192, 8448, 16384, 7994},
		"no overhead, a small pod": {128, 128, 256, 64},
	} {
		if got := podMemory(c.limits<<20, c.outer<<20, driver.Shape{Memory: c.vm << 20}) >> 20; got != c.want {
			t.Errorf("%s: got %d MiB, want %d", name, got, c.want)
		}
	}
}
