//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// bystander starts a container that must keep working whatever another container does. works checks that it still does.
func (r *rig) bystander() (works func()) {
	r.Helper()
	c := r.start()
	return func() {
		r.Helper()
		r.equal("what a neighbour writes and reads", c.sh("echo fine >/note; cat /note"), "fine")
	}
}

func TestExhaustionOfMemoryAndProcessesStaysInTheVM(t *testing.T) {
	r := onAgentvm(t)
	works := r.bystander()
	c := r.start(small)
	r.equal("the status of a process that takes all memory", c.try("sh", "-c", "tail /dev/zero").status, 137)
	r.equal("the container's status then", string(c.status()), "running")
	r.equal("the guest's count of kills", c.metrics().MemoryEvents.OomKill, uint64(1))

	// The container has no process limit, so only its memory limit stops the fork bomb.
	c = r.start(small, script("bomb() { bomb | bomb & sleep 1000; }; bomb; sleep 1000"))
	before := len(processes())
	r.within(20*time.Second, "the bomb has gone off", func() bool { return c.metrics().Pids.Current > 100 })
	works()
	if threads, more := r.number(cgroupFile(c.ID(), "pids.current", "pids.current")), len(processes())-before; threads > 64 || more > 0 {
		r.Errorf("on the host it has %d threads, and there are %d more processes", threads, more)
	}
	r.removeInTime(factor, map[string]*task{"a fork bomb": c})
}

func TestExhaustionOfDisksStaysOnThem(t *testing.T) {
	r := onAgentvm(t)
	works := r.bystander()
	share, logs := r.smallDisk("4m,nr_inodes=50"), r.smallDisk("4m")
	c := r.startWith(cio.LogFile(logs+"/log"), busybox, small, withBlockRoot, annotate("disk-size", "16Mi"), bind(share, "/share"))

	c.refuses("cat /dev/zero >/fill", "No space left")
	c.sh("sync")
	container, err := client.LoadContainer(r.ctx, c.ID())
	r.check(err)
	disks := glob(r.snapshotDir(container) + "/fs*agentvm*")
	if len(disks) != 1 || size(disks[0]) > 16<<20 {
		r.Errorf("a root of 16 MiB is not in one file of that size: %s", disks)
	}
	c.refuses("cd /share; seq 100 | xargs touch", "No space left")
	c.refuses("cat /dev/zero >/share/1", "No space left")

	// Output that does not fit on the log's disk is dropped, and the container keeps running.
	c.sh(fmt.Sprintf("yes a line of the log | head -c %d >/proc/1/fd/1", 7<<20))
	r.within(5*time.Second, "the log has filled its disk", func() bool { return size(logs+"/log") == 4<<20 })
	r.check(c.add(cio.NullIO, false, "sh", "-c", "yes >/proc/1/fd/1").Start(r.ctx))
	works()
	r.removeInTime(factor, map[string]*task{"full disks": c})
}

func TestExhaustionByLookupsAndConnectionsSparesTheNeighbours(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	neighbour := r.detach("--dns", resolver, busybox, "sleep", "100000")
	const allowance = 1 << 20
	c := r.startOnline(busybox, small, withPolicy(r.policy(`allow: ["*.ok.test", `+good+":9999]")),
		withSettings(r.settings(fmt.Sprintf("audit_size = '%dKi'", allowance>>10))), edit(func(s *specs.Spec) { s.Process.Rlimits = nil }),
		oci.WithEnv([]string{"GOMAXPROCS=1"}))
	count := fmt.Sprint(max(scaled(600), 75))
	c.probes(
		"lookups "+count+" ok.test. "+resolver, count, "lookups "+count+" no.test. "+resolver, count,
		"connections "+count+" "+good+":9999", count, "connections "+count+" "+good+":80", count, "connections "+count+" "+bad+":9999", "0",
	)
	r.check(c.add(cio.NullIO, false, "/probe", "lookups 100000000 ok.test. "+resolver).Start(r.ctx))
	r.equal("what the neighbour fetches meanwhile", r.in(neighbour, "wget -qO- http://other.test/"), "hello")
	r.removeInTime(factor, map[string]*task{"floods": c})

	files, _ := filepath.Glob("/var/lib/agentvm/audit/default/" + c.ID() + "/audit*")
	total := 0
	for _, file := range files {
		total += size(file)
	}
	if len(files) < 2 || total > allowance/4 {
		r.Errorf("its audit log has %d bytes in %s", total, strings.Join(files, " "))
	}
}
