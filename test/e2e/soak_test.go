//go:build e2e

package e2e

import (
	"context"
	"debug/buildinfo"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/agentvm/agentvm/test/e2e/world"
)

var (
	soakCount    = flag.Int("soak", 0, "run TestSoak, with this many lifecycles")
	soakParallel = flag.Int("soak-parallel", 8, "how many of them run at a time")
)

// soak is the state that the lifecycles of a run share.
type soak struct {
	template, policy string
	// volumes contains the volumes that are not in use.
	volumes chan string
}

// Each of the lifecycles takes a container from create to delete, and checks a value that is unique to that container.
var lifecycles = []struct {
	name string
	run  func(r *rig, s *soak, own string)
}{
	{"exit", func(r *rig, _ *soak, own string) {
		r.equal("the outcome", r.try(r.ctrRun(nil, "sh", "-c", "echo $0; echo error >&2; exit 3", own)...), outcome{own + "\n", "error\n", 3})
	}},
	{"exec-pause-kill", func(r *rig, _ *soak, own string) {
		c := r.start()
		r.check(c.Pause(r.ctx))
		r.check(c.Resume(r.ctx))
		r.equal("the output", c.sh("echo "+own), own)
		c.kill(syscall.SIGKILL)
		r.equal("the status", r.wait(c), 137)
	}},
	{"stdin-to-bind", func(r *rig, _ *soak, own string) {
		dir, input := r.TempDir(), strings.Repeat(own+"\n", 10_000)
		stdin := cio.NewCreator(cio.WithStreams(strings.NewReader(input), nil, nil))
		c := r.startWith(stdin, busybox, bind(dir, "/w"), script(fmt.Sprint("head -c ", len(input), " >/w/part; mv /w/part /w/whole")))
		r.equal("the status", r.wait(c), 0)
		r.equal("whether the file is the input", read(dir+"/whole") == input, true)
	}},
	{"egress", func(r *rig, s *soak, own string) {
		got := r.must(r.nerdctlRun("--log-driver", "none", "--dns", world.Resolver, annotation("policy", s.policy), busybox, "sh", "-c",
			"wget -qO- http://other.test/bytes/65536 | wc -c; nc "+world.Bad+" 9999 </dev/null 2>/dev/null || echo $0", own)...)
		r.equal("the output", got, "65536\n"+own)
	}},
	{"suspend", func(r *rig, _ *soak, own string) {
		c := r.start()
		c.sh("echo " + own + " >/dev/shm/note")
		r.suspend(c.ID())
		r.equal("the note", c.sh("cat /dev/shm/note"), own)
	}},
	{"block-and-volume", func(r *rig, s *soak, own string) {
		volume := <-s.volumes
		r.Cleanup(func() { s.volumes <- volume })
		got := r.must(r.ctrRun([]string{blockRoot, annotation("volumes", volume+":/data")}, "sh", "-ec", "echo $0 >/own; cat /own >>/data/log; tail -n1 /data/log", own)...)
		r.equal("the output", got, own)
	}},
	{"never-started", func(r *rig, _ *soak, _ string) {
		c := r.create(r.container(busybox), cio.NullIO)
		r.equal("the status", c.status(), containerd.Created)
	}},
	{"clone", func(r *rig, s *soak, own string) {
		r.equal("the notes", r.start(annotate("template", s.template)).sh("echo "+own+" >>/dev/shm/note; cat /dev/shm/note"), "saved\n"+own)
	}},
	{"VMM-killed", func(r *rig, _ *soak, _ string) {
		c := r.start()
		r.sigkill(r.sandbox(c.ID()).VMMPID)
		r.equal("the status", r.wait(c), 137)
	}},
	{"checkpoint", func(r *rig, _ *soak, own string) {
		container, dir := r.container(busybox), r.TempDir()
		c := r.create(container, cio.NullIO)
		r.check(c.Start(r.ctx))
		c.sh("echo " + own + " >/dev/shm/note")
		_, err := c.Checkpoint(r.ctx, containerd.WithCheckpointImagePath(dir))
		r.check(err)
		c.end()
		c.Task, err = container.NewTask(r.ctx, cio.NullIO, containerd.WithRestoreImagePath(dir))
		r.check(err)
		r.check(c.Start(r.ctx))
		r.equal("the note", c.sh("cat /dev/shm/note"), own)
	}},
}

func TestSoak(t *testing.T) {
	const enoughFailures = 10
	if *soakCount <= 0 {
		t.Skip("this takes an hour: run `make soak`")
	}
	if *soakParallel <= 0 {
		t.Fatal("-soak-parallel must be at least 1")
	}
	*long = true // The run as a whole has no deadline.
	r := onAgentvm(t)
	r.failOnRaces()
	w := r.startWorld()
	s := r.prepareSoak()
	descriptors := func() int { return countEntries(proc(r.number(read(envDir+"/containerd.pid")), "fd")) }
	before, began, stopGC := descriptors(), time.Now(), r.collectMeanwhile(limit(2*time.Second))

	var begun, ended, failed atomic.Int64
	var workers sync.WaitGroup
	for range *soakParallel {
		workers.Go(func() {
			for n := int(begun.Add(1)); n <= *soakCount && failed.Load() < enoughFailures; n = int(begun.Add(1)) {
				kind := lifecycles[n%len(lifecycles)]
				if !t.Run(fmt.Sprint(n, "-", kind.name), func(t *testing.T) {
					ctx, cancel := context.WithTimeout(r.ctx, limit(2*time.Minute))
					t.Cleanup(cancel)
					kind.run(&rig{T: t, ctx: ctx, runtime: agentvm}, s, fmt.Sprint("lifecycle-", n))
				}) {
					failed.Add(1)
				}
				if count := ended.Add(1); count%50 == 0 {
					fmt.Printf("%d lifecycles, %d failed, in %s\n", count, failed.Load(), time.Since(began).Round(time.Second))
				}
			}
		})
	}
	workers.Wait()
	took := time.Since(began)
	t.Logf("%d lifecycles, %d at a time, %d failed: %s, or %s each", ended.Load(), *soakParallel, failed.Load(),
		took.Round(time.Second), (took / time.Duration(ended.Load())).Round(time.Millisecond))

	r.equal("what gc has taken", stopGC(), "")
	r.equal("what is left for gc", r.must("agentvm", "gc", "--dry-run"), "no leftovers")
	r.equal("whether a denied connection got out", strings.Contains(w.Arrivals(), world.Bad), false)
	r.within(10*time.Second, "containerd has closed what it opened", func() bool { return descriptors() <= before+*soakParallel })
}

// prepareSoak also builds the boot templates, so that no lifecycle's timing includes a cold boot.
func (r *rig) prepareSoak() *soak {
	original := r.start(withBlockRoot)
	original.sh("echo saved >/dev/shm/note")
	s := &soak{
		template: r.saveTemplate(original.ID()), volumes: make(chan string, *soakParallel),
		policy: r.policy("allow: [other.test]\ncredentials: [{env: TOKEN, file: " + r.setSecret("token", secret) + ", hosts: [other.test]}]"),
	}
	original.end()
	for range *soakParallel {
		s.volumes <- r.volume("16Mi")
	}
	return s
}

// failOnRaces fails the test at its end if a program built by `test/with-env --race` has reported a race.
func (r *rig) failOnRaces() {
	shim, err := exec.LookPath("containerd-shim-agentvm-v2")
	r.check(err)
	info, err := buildinfo.ReadFile(shim)
	r.check(err)
	detects := strings.Contains(info.String(), "-race=true")
	r.Log("the race detector is on:", detects)
	r.equal("whether the shim has the race detector", detects, os.Getenv("AGENTVM_RACE") == "1")
	r.Cleanup(func() {
		for _, path := range glob(envDir + "/race.*") {
			if report := read(path); strings.Contains(report, "DATA RACE") || r.Failed() && report != "" {
				r.Errorf("%s:\n%.8000s", path, report)
			}
		}
	})
}
