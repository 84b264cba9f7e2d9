//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/oci"
	"go.yaml.in/yaml/v3"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// hostUse sums the proportional memory, in MiB, and the CPU time of the processes of the only sandbox. It leaves out
// an emulator's translated code.
func hostUse() (memory map[string]int, total int, cpu time.Duration) {
	memory = map[string]int{}
	for name, pid := range map[string]int{
		"VMM": findVMM(), "shim": findProcess("serve"), "files": findProcess("agentvm-fs"), "gateway": findProcess("agentvm-gateway"),
		"anchor": findProcess("agentvm-anchor"),
	} {
		var kib, user, system int
		isCode := false
		for line := range strings.Lines(read(proc(pid, "smaps"))) {
			if words := strings.Fields(line); !strings.HasSuffix(words[0], ":") {
				isCode = words[1] == "rwxp"
			} else if words[0] == "Pss:" && !isCode {
				size, _ := strconv.Atoi(words[1])
				kib += size
			}
		}
		if stat := strings.Fields(read(proc(pid, "stat"))); len(stat) > 14 {
			_, _ = fmt.Sscan(stat[13]+" "+stat[14], &user, &system)
		}
		memory[name], total, cpu = kib>>10, total+kib>>10, cpu+time.Duration(user+system)*10*time.Millisecond
	}
	return memory, total, cpu
}

// The RuntimeClass's overhead must cover what a busy sandbox uses on the host beyond its limit.
func TestLongDeployedOverhead(t *testing.T) {
	takesMinutes(t)
	var class struct {
		Overhead struct {
			PodFixed struct{ Memory settings.Size } `yaml:"podFixed"`
		}
	}
	if err := yaml.Unmarshal([]byte(read(inCheckout("deploy/runtimeclass.yaml"))), &class); err != nil {
		t.Fatal(err)
	}
	for _, mib := range []int{128, 1024} {
		t.Run(fmt.Sprint(mib, "Mi"), func(t *testing.T) {
			r := onAgentvm(t)
			r.startWorld()
			// The file is larger than the memory left under the limit, so the guest's page cache fills that memory.
			const free = 64
			data := r.write(r.TempDir()+"/data", "")
			r.check(os.Truncate(data, 2*free<<20))
			c := r.startOnline(python, oci.WithMemoryLimit(uint64(mib)<<20), bind(data, "/data", "ro"), withPolicy(r.policy("allow: ['*.test']")))
			c.probes("lookup a.test. A udp "+world.Resolver, world.Good)
			time.Sleep(10 * time.Second)
			_, _, before := hostUse()
			time.Sleep(10 * time.Second)
			parts, idle, after := hostUse()
			t.Logf("idle: %d MiB %v, and %dm of a CPU", idle, parts, (after-before)/(10*time.Millisecond))
			if inLab {
				c.end()
				t.Skip("filling a guest's memory takes too long in the lab")
			}

			peak, done := 0, make(chan struct{})
			var sampling sync.WaitGroup
			sampling.Go(func() {
				for {
					if now, total, _ := hostUse(); total > peak {
						parts, peak = now, total
					}
					select {
					case <-done:
						return
					case <-time.After(limit(250 * time.Millisecond)):
					}
				}
			})
			got := c.try("python3", "-c", fmt.Sprintf(`held = b"x" * (%d << 20); import os; raise SystemExit(os.system("""set -e
				find /usr/lib -size +1G; cat /data >/dev/null
				curl -sSf --parallel -o /dev/null 'http://a.test/bytes/100000?[1-20]'""") != 0)`, mib-free))
			close(done)
			sampling.Wait()
			r.succeeded("the load", got)
			t.Logf("busy: %d MiB %v, which is %d over the limit", peak, parts, peak-mib)
			if allowed := int(class.Overhead.PodFixed.Memory >> 20); peak < mib-free || peak-mib > allowed {
				t.Errorf("the peak is %d MiB, and the RuntimeClass allows %d over the limit", peak, allowed)
			}
			c.end()
		})
	}
}
