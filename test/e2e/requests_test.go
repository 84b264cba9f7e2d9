//go:build e2e

package e2e

import (
	"os"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/agentvm/agentvm/test/fileload"
)

func TestFileRequestsStayWithinTheirTargets(t *testing.T) {
	r := onAgentvm(t)
	// One request for each directory would exceed the target for git.
	dir, tracked, packed := r.TempDir(), max(scaled(520), 100), 60
	r.check(fileload.MakeRepository(dir, tracked))
	r.check(fileload.MakeArchive(dir, packed))
	c := r.startWith(cio.NullIO, python, withSharedRoot, bind(dir, "/w"))
	meter, err := fileload.OpenMeter(findProcess("/agentvm-fs"))
	r.check(err)
	defer func() { r.check(meter.Close()) }()
	load := fileload.Container{Meter: meter, Host: dir, Bind: "/w", Run: func(args ...string) (string, error) {
		return r.succeeded(args, c.try(args...)), nil
	}}

	first, second, err := load.Import()
	r.check(err)
	status, err := load.GitStatus(tracked)
	r.check(err)
	unpacking, err := load.Unpack(packed)
	r.check(err)
	for _, result := range []fileload.Result{first, second, status, unpacking} {
		total := result.Requests.Total()
		r.Logf("%s, %d files: %d requests (%s)", result.Name, result.Files, total, result.Requests)
		if total > result.Limit {
			r.Errorf("%s: the target is %d requests", result.Name, result.Limit)
		}
	}
	if first.Requests.Total() == 0 || unpacking.Requests.Total() < 2*packed {
		r.Error("the counter misses requests: each new file needs a CREATE and a WRITE")
	}
}

// The guest has prefetched these directories and their files, and its kernel has not yet looked up the files that change.
func TestRootIsLiveWhereItWasAnsweredInAdvance(t *testing.T) {
	likeRuncOn(t, onlyShared, func(r *rig) {
		c := r.start()
		top := proc(int(c.Pid()), "root/var/top")
		for _, dir := range []string{"host", "guest"} {
			for _, name := range []string{"read", "changed", "removed"} {
				r.write(top+"/"+dir+"/"+name, "old")
			}
			r.check(os.Symlink("removed", top+"/"+dir+"/link"))
		}
		time.Sleep(1100 * time.Millisecond) // Past the short timeouts that follow a change.
		c.sh("cd /var/top; for d in host guest; do test ! -e $d/missing; cat $d/read; done")

		const change = "printf new >changed; rm removed; printf made >made; ln -sf made link; chmod 600 read; "
		const look, want = "ls | xargs; cat changed made link; stat -c %a read; test -e removed || echo gone",
			"changed link made read\nnewmademade600\ngone"
		r.equal("the guest's changes", c.sh("cd /var/top/guest; "+change+look), want)
		r.must("sh", "-ec", "cd "+top+"/host; "+change)
		c.sees("cd /var/top/host; "+look, want)
	})
}
