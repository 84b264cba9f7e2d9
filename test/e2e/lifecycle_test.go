//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/cgroups/v3/cgroup2/stats"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// watchEvents returns a function that waits for the next task events, and checks that they are the given events.
func (r *rig) watchEvents() func(want string) {
	envelopes, errs := client.Subscribe(r.ctx, `topic~="^/tasks/"`)
	return func(want string) {
		r.Helper()
		var topics []string
		for range strings.Fields(want) {
			select {
			case e := <-envelopes:
				topics = append(topics, strings.TrimPrefix(e.Topic, "/tasks/"))
			case err := <-errs:
				r.Fatalf("after %s: %v", topics, err)
			}
		}
		r.equal("the events", strings.Join(topics, " "), want)
	}
}

func (t *task) remove() {
	t.r.Helper()
	_, err := t.Delete(t.r.ctx)
	t.r.check(err)
}

func TestEventsComeInOrder(t *testing.T) {
	likeRunc(t, func(r *rig) {
		events := r.watchEvents()
		c := r.start()
		c.sh("true")
		r.check(c.Pause(r.ctx))
		r.check(c.Resume(r.ctx))
		p := c.add(cio.NullIO, false, "sleep", "1000")
		r.check(p.Start(r.ctx))
		c.kill(syscall.SIGKILL)
		r.equal("the container's status", r.wait(c), 137)
		r.equal("the exec's status", r.wait(p), 137)
		c.remove()
		events("create start exec-added exec-started exit paused resumed exec-added exec-started exit exit")
		if r.runtime == agentvm { // runc's shim can exit before it has sent this one.
			events("delete")
		}
	})
}

func TestEachStateAllowsWhatItShould(t *testing.T) {
	likeRunc(t, func(r *rig) {
		container := r.container(busybox, script("trap 'exit 7' TERM; touch /ready; sleep 1000 & wait"))
		c := r.create(container, cio.NullIO)
		r.equal("the status after create", c.status(), containerd.Created)
		r.equal("whether the workload ran before start", exists(proc(int(c.Pid()), "root/ready")), false)
		if c.Pause(r.ctx) == nil {
			r.Error("a created container was paused")
		}
		_, err := c.Delete(r.ctx, containerd.WithProcessKill)
		r.check(err)

		c = r.create(container, cio.NullIO)
		r.check(c.Start(r.ctx))
		if c.Start(r.ctx) == nil || c.Resume(r.ctx) == nil {
			r.Error("a running container was started or resumed")
		}
		r.within(5*time.Second, "the workload is ready", func() bool { return exists(proc(int(c.Pid()), "root/ready")) })
		pids, err := c.Pids(r.ctx)
		r.check(err)
		r.equal("the first of the PIDs", pids[0].Pid, c.Pid())

		p := c.add(cio.NullIO, false, "sleep", "1000")
		r.check(p.Start(r.ctx))
		r.check(p.Kill(r.ctx, syscall.SIGTERM))
		r.equal("the exec's status", r.wait(p), 143)

		c.kill(syscall.SIGTERM)
		r.equal("the container's status", r.wait(c), 7)
		r.equal("the status after exit", c.status(), containerd.Stopped)
		r.equal("the VMM of a stopped container", findVMM(), 0)
		if err := c.Kill(r.ctx, syscall.SIGKILL); !errdefs.IsNotFound(err) {
			r.Errorf("killing a stopped container: %v", err)
		}
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func TestSignalsToTheTasksPIDReachTheContainer(t *testing.T) {
	likeRunc(t, func(r *rig) {
		for sig, status := range map[syscall.Signal]int{syscall.SIGTERM: 7, syscall.SIGKILL: 137} {
			c := r.start(script("trap 'exit 7' TERM; touch /ready; sleep 1000 & wait"))
			r.within(5*time.Second, "the workload is ready", func() bool { return exists(proc(int(c.Pid()), "root/ready")) })
			r.check(syscall.Kill(int(c.Pid()), sig))
			r.equal("the status after "+sig.String(), r.wait(c), status)
		}
	})
}

func TestKillAllReachesEveryProcess(t *testing.T) {
	r := onAgentvm(t) // From 1.2 on, runc does this only for SIGKILL.
	c := r.start()
	p := c.add(cio.NullIO, false, "sleep", "1000")
	r.check(p.Start(r.ctx))
	r.check(c.Kill(r.ctx, syscall.SIGTERM, containerd.WithKillAll))
	r.equal("the exec's status", r.wait(p), 143)
}

func TestMissingProgramIsNamed(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start()
		for _, args := range [][]string{r.ctrRun(nil, "no-such-program"), {"ctr", "task", "exec", "--exec-id", newID(), c.ID(), "no-such-program"}} {
			got := r.try(args...)
			r.equal("the status", got.status, 1)
			r.contains("the error", got.stderr, "no-such-program", "not found")
		}
		r.equal("a later exec", c.sh("echo fine"), "fine")
	})
}

func TestPauseStopsTheWorkload(t *testing.T) {
	likeRunc(t, func(r *rig) {
		var output buffer
		c := r.startWith(into(&output, &output), busybox, script("i=0; while :; do echo $((i += 1)); usleep 10000; done"))
		advances := func() {
			r.Helper()
			before := len(output.String())
			r.within(5*time.Second, "the output grows", func() bool { return len(output.String()) > before+8 })
		}
		for range 3 {
			advances()
			r.check(c.Pause(r.ctx))
			r.equal("the status", c.status(), containerd.Paused)
			_, err := c.Metrics(r.ctx)
			r.check(err)
			time.Sleep(limit(50 * time.Millisecond))
			before := output.String()
			time.Sleep(limit(100 * time.Millisecond))
			r.equal("the output while paused", output.String(), before)
			r.check(c.Resume(r.ctx))
		}
		r.equal("an exec after the pauses", c.sh("echo fine"), "fine")
		r.check(c.Pause(r.ctx))
		c.kill(syscall.SIGKILL)
		r.equal("the status of a container killed while paused", r.wait(c), 137)
		got := output.String()
		r.equal("the lines", got, numbers(strings.Count(got, "\n")))
	})
}

func (t *task) metrics() *stats.Metrics {
	t.r.Helper()
	metric, err := t.Metrics(t.r.ctx)
	t.r.check(err)
	var m stats.Metrics
	t.r.check(typeurl.UnmarshalTo(metric.Data, &m))
	return &m
}

func TestStatsAndUpdate(t *testing.T) {
	r := onAgentvm(t)
	c := r.start(withCgroupfs, oci.WithMemoryLimit(100<<20), oci.WithCPUCFS(100_000, 100_000))
	c.sh("dd if=/dev/zero of=/dev/shm/held bs=1M count=20")
	m := c.metrics()
	if used := m.Memory.Usage >> 20; used < 20 || used > 35 || m.Memory.Shmem>>20 != 20 || m.CPU.UsageUsec == 0 {
		r.Errorf("20 MiB are held, and the metrics are %v", m)
	}
	r.equal("the limit", m.Memory.UsageLimit, uint64(100<<20))
	r.equal("the processes", m.Pids.Current, uint64(1))

	update := func(memory, quota int64) error {
		return c.Update(r.ctx, containerd.WithResources(&specs.LinuxResources{
			Memory: &specs.LinuxMemory{Limit: &memory}, CPU: &specs.LinuxCPU{Quota: &quota},
		}))
	}
	r.check(update(150<<20, 80_000))
	r.contains("the refusal", fmt.Sprint(update(1<<30, 0)), "a VM cannot grow")
	r.contains("the refusal", fmt.Sprint(update(0, 400_000)), "a VM cannot grow")
	r.equal("the guest's limits", c.sh("cd /sys/fs/cgroup; cat memory.max cpu.max"), fmt.Sprintf("%d\n80000 100000", 150<<20))
	r.equal("the host's CPU quota", strings.Fields(cgroupFile(c.ID(), "cpu.max", "cpu.cfs_quota_us"))[0], "80000")
}

func TestOutOfMemoryIsReportedBeforeTheExit(t *testing.T) {
	r := onAgentvm(t)
	hog := []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=512M", "count=1"}
	events := r.watchEvents()
	c := r.start(oci.WithMemoryLimit(32<<20), oci.WithProcessArgs(hog...))
	r.equal("the status", r.wait(c), 137)
	c.remove()
	events("create start oom exit delete")

	c = r.start(oci.WithMemoryLimit(32 << 20))
	r.equal("the exec's status", c.try(hog...).status, 137)
	r.equal("the container's status", c.status(), containerd.Running)
	r.equal("the count of kills", c.metrics().MemoryEvents.OomKill, uint64(1))
}

func TestHooksRunInOrderWithTheState(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		hook := func(name string) []specs.Hook {
			return []specs.Hook{{Path: "/bin/sh", Env: []string{"NAME=" + name, "PATH=/bin:/usr/bin"}, Args: []string{
				"sh", "-c", `echo $NAME >>$0/order; cat >$0/$NAME; readlink /proc/self/ns/net >$0/$NAME.net`, dir,
			}}}
		}
		c := r.start(bind(dir, dir), oci.WithAnnotations(map[string]string{"key": "value"}), edit(func(s *specs.Spec) {
			s.Hooks = &specs.Hooks{
				Prestart: hook("prestart"), CreateRuntime: hook("createRuntime"), CreateContainer: hook("createContainer"), //nolint:staticcheck // Docker uses it.
				StartContainer: hook("startContainer"), Poststart: hook("poststart"), Poststop: hook("poststop"),
			}
		}))
		r.contains("the state", read(dir+"/createRuntime"), `"status":"creating"`, fmt.Sprintf(`"pid":%d`, c.Pid()), `"key":"value"`, `/default/`+c.ID())
		r.equal("createRuntime's network", read(dir+"/createRuntime.net"), link("/proc/self/ns/net")+"\n")
		r.equal("createContainer's network", read(dir+"/createContainer.net"), link(proc(int(c.Pid()), "ns/net"))+"\n")
		r.within(5*time.Second, "startContainer has run", func() bool { return read(dir+"/startContainer.net") != "" })
		c.kill(syscall.SIGKILL)
		r.wait(c)
		c.remove()
		order := strings.Fields(read(dir + "/order"))
		if len(order) == 6 {
			slices.Sort(order[3:5]) // No runtime waits for startContainer before it runs poststart.
		}
		r.equal("the order", strings.Join(order, " "), "prestart createRuntime createContainer poststart startContainer poststop")
		r.contains("poststop's state", read(dir+"/poststop"), `"status":"stopped"`)
	})
}

func TestFailedHookFailsTheCreateAndPoststopRuns(t *testing.T) {
	likeRunc(t, func(r *rig) {
		for message, hook := range map[string]specs.Hook{
			"no lease left": {Path: "/bin/sh", Args: []string{"sh", "-c", "echo no lease left >&2; exit 1"}},
			"timeout":       {Path: "/bin/sleep", Args: []string{"sleep", "1000"}, Timeout: new(1)},
		} {
			mark := r.TempDir() + "/poststop"
			_, err := r.container(busybox, edit(func(s *specs.Spec) {
				s.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{hook}, Poststop: []specs.Hook{{Path: "/bin/touch", Args: []string{"touch", mark}}}}
			})).NewTask(r.ctx, cio.NullIO)
			r.contains("the error", fmt.Sprint(err), message)
			r.equal("whether poststop ran", exists(mark), true)
		}
	})
}

func TestRuntimeInfo(t *testing.T) {
	r := onAgentvm(t)
	if strings.Contains(r.must("containerd", "--version"), "1.7") {
		t.Skip("containerd 1.7 never asks for -info")
	}
	r.contains("the runtime's info", r.must("ctr", "plugins", "inspect-runtime", "--runtime", agentvm), `"Name": "`+agentvm, `"createRuntime"`, `"ociVersionMin"`)
}

func TestContainersSurviveARestartOfContainerd(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(script("trap 'exit 7' TERM; sleep 1000 & wait"))
		c.sh("echo kept >/dev/shm/mark")
		r.must("restart-containerd")
		r.within(10*time.Second, "the client is connected again", func() bool {
			_, err := c.Status(r.ctx)
			return err == nil
		})
		r.equal("the guest's memory", c.sh("cat /dev/shm/mark"), "kept")
		c.kill(syscall.SIGTERM)
		r.equal("the status", r.wait(c), 7)
		if r.runtime == agentvm {
			deletes, _ := client.Subscribe(r.ctx, `topic=="/tasks/delete"`)
			r.must("ctr", "version") // This gives the subscription time to start.
			c.remove()
			r.within(5*time.Second, "events reach the new containerd", func() bool {
				select {
				case <-deletes:
					return true
				default:
					return false
				}
			})
		}
	})
}

func TestStoppedContainerStartsAgainWithItsFiles(t *testing.T) {
	likeRunc(t, func(r *rig) {
		name := r.detach(busybox, "sh", "-c", "echo run >>/runs; trap 'exit 0' TERM; touch /dev/shm/up; sleep 1000 & wait")
		const runs = "until [ -e /dev/shm/up ]; do sleep 0.1; done; cat /runs"
		r.equal("the runs", r.must("nerdctl", "exec", name, "sh", "-c", runs), "run")
		r.must("nerdctl", "restart", name)
		r.equal("the runs", r.must("nerdctl", "exec", name, "sh", "-c", runs), "run\nrun")
	})
}
