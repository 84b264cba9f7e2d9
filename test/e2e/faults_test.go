//go:build e2e

package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/ops/doctor"
)

func TestDeathOfAHostProcessEndsTheTaskWithTheReason(t *testing.T) {
	r := onAgentvm(t)
	for reason, victim := range map[string]func(id string) int{
		"agentvm: the VMM was ended by signal 9": func(id string) int { return r.sandbox(id).VMMPID },
		"agentvm: the file server ended":         func(string) int { return findProcess("/agentvm-fs") },
	} {
		var stderr buffer
		c := r.startWith(into(&stderr, &stderr), busybox)
		p := c.add(cio.NullIO, false, "sleep", "1000")
		r.check(p.Start(r.ctx))
		r.check(syscall.Kill(victim(c.ID()), syscall.SIGKILL))
		r.within(5*time.Second, "the task stops", func() bool { return c.status() == "stopped" })
		r.equal("the container's status", r.wait(c), 137)
		r.equal("the exec's status", r.wait(p), 137)
		c.remove()
		r.contains("the container's stderr", stderr.String(), reason)
	}
}

func TestLongKillEndsAGuestThatDoesNotAnswer(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	c := r.start()
	r.check(syscall.Kill(r.sandbox(c.ID()).VMMPID, syscall.SIGSTOP))
	c.kill(syscall.SIGKILL)
	r.equal("the status", r.wait(c), 137)
}

func killShim(r *rig, id string) {
	r.Helper()
	pid := findProcess("/containerd-shim-agentvm-v2", id, "serve")
	if pid == 0 {
		r.Fatalf("%s has no shim", id)
	}
	r.check(syscall.Kill(pid, syscall.SIGKILL))
}

// The leak check is the main assertion. A hook blocks the shim in the middle of the call.
func TestShimKilledInACallLeavesNothing(t *testing.T) {
	for _, call := range []string{"create", "start"} {
		t.Run(call, func(t *testing.T) {
			r := onAgentvm(t)
			dir := r.TempDir()
			hold := []specs.Hook{{Path: "/bin/sh", Args: []string{"sh", "-c", "touch $0/held; until [ -e $0/poststop ] || [ ! -d $0 ]; do sleep 0.1; done", dir}}}
			hooks := &specs.Hooks{CreateRuntime: hold, Poststop: []specs.Hook{{Path: "/bin/touch", Args: []string{"touch", dir + "/poststop"}}}}
			if call == "start" {
				hooks.CreateRuntime, hooks.Poststart = nil, hold
			}
			c := r.container(busybox, edit(func(s *specs.Spec) { s.Hooks = hooks }))
			failed := make(chan error, 1)
			go func() {
				task, err := c.NewTask(r.ctx, cio.NullIO)
				if err == nil {
					err = task.Start(r.ctx)
				}
				failed <- err
			}()
			r.within(10*time.Second, "the hook and the VMM run", func() bool {
				return exists(dir+"/held") && findVMM() != 0
			})
			killShim(r, c.ID())
			if <-failed == nil {
				r.Error("the call succeeded")
			}
			r.within(10*time.Second, "the task is gone and poststop has run", func() bool {
				_, err := c.Task(r.ctx, nil)
				return err != nil && exists(dir+"/poststop")
			})
		})
	}
}

func TestShimKilledWhileRunningLeavesNothing(t *testing.T) {
	r := onAgentvm(t)
	name := r.detach("-p", "8080:80", busybox, "sleep", "100000")
	killShim(r, r.sandbox(name).ID)
	r.within(10*time.Second, "the lease is gone", func() bool { return len(leases()) == 0 })
	r.within(10*time.Second, "the clean-up has ended", func() bool { return findProcess("/containerd-shim-agentvm-v2") == 0 })
	r.equal("the sandboxes", r.must("agentvm", "ls", "--json"), "[]")
}

// refused checks that a run fails with a one-line error, and that doctor reports the same fault.
func (r *rig) refused(settings, check string, words ...string) {
	r.Helper()
	got := r.try(r.ctrRun([]string{"--runtime-config-path", settings}, "true")...)
	if got.status == 0 || strings.Count(got.stderr, "\n") != 1 {
		r.Errorf("want one line of error, got %+v", got)
	}
	r.contains("the error", got.stderr, words...)
	results, status := r.doctor("--config", settings)
	r.equal("doctor's status", status, 1)
	r.equal(fmt.Sprint("the check ", check, " in ", results), results[check].Status, doctor.Fail)
}

func TestMissingKernel(t *testing.T) {
	r := onAgentvm(t)
	r.refused(r.settings(`kernel = "/no/vmlinux"`), "kernel", "the guest kernel /no/vmlinux is missing", "make build")
}

func TestKernelThatCannotBoot(t *testing.T) {
	r := onAgentvm(t)
	junk := r.write(r.TempDir()+"/vmlinux", strings.Repeat("junk", 10))
	r.refused(r.settings(fmt.Sprintf("kernel = %q", junk)), "boot", "the guest did not boot", "agentvm doctor")
}

func TestMisspeltSetting(t *testing.T) {
	r := onAgentvm(t)
	r.refused(r.settings("template = false"), "settings", `unknown setting "template"`, `"templates"`)
}

func TestUnusableKVM(t *testing.T) {
	r := onAgentvm(t)
	// Where KVM works, replace /dev/kvm with a device that opens and does nothing, in the test environment's mount namespace
	// only.
	if !strings.Contains(read("/etc/agentvm/config.toml"), "allow_emulation") {
		r.check(syscall.Mount("/dev/null", "/dev/kvm", "", syscall.MS_BIND, ""))
		defer func() { r.check(syscall.Unmount("/dev/kvm", 0)) }()
	}
	r.refused(r.write(r.TempDir()+"/config.toml", fmt.Sprintf("vmm = %q\n", vmm)), "kvm", "KVM", "allow_emulation")
}

func (r *rig) smallDisk(size string) string {
	dir := r.TempDir()
	r.check(syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
	r.Cleanup(func() { r.check(syscall.Unmount(dir, 0)) })
	return dir
}

func TestFullStateDisk(t *testing.T) {
	r := onAgentvm(t)
	// A full ext4 of this size still reports 16 MiB as free, which nobody can use.
	for _, dir := range []string{r.smallDisk("1m"), r.stateDisk("1G")} {
		r.leaveFree(dir, 0)
		r.refused(r.settings(fmt.Sprintf("state_dir = %q", dir)), "state", "no space left", dir)
		r.equal("the number of jails", countEntries(dir+"/jails"), 0)
	}
}

func TestDoctorWarnsOfStateOnATmpfs(t *testing.T) {
	r := onAgentvm(t)
	results, _ := r.doctor("--config", r.settings(fmt.Sprintf("state_dir = %q", r.smallDisk("1g"))))
	r.equal("the status", results["state"].Status, doctor.Warn)
	r.contains("the reason", results["state"].Detail, "tmpfs")
}

func TestDiskTooSmallForATemplateMeansAColdBoot(t *testing.T) {
	r := onAgentvm(t)
	dir := r.smallDisk("50m")
	r.equal("the output", r.must(r.ctrRun([]string{"--runtime-config-path", r.settings(fmt.Sprintf("state_dir = %q", dir))}, "echo", "ran")...), "ran")
	r.equal("the KiB left in use beside the usage records", strings.Fields(r.must("du", "-s", "--exclude="+dir+"/usage", dir))[0], "0")
}

func TestFullShareGivesTheGuestENOSPC(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(bind(r.smallDisk("1m"), "/small"))
		c.refuses("dd if=/dev/zero of=/small/file bs=64k count=32", "No space left")
		c.sh("rm /small/file")
		r.within(2*time.Second, "the space is free again", func() bool {
			return c.try("dd", "if=/dev/zero", "of=/small/other", "bs=64k", "count=8").status == 0
		})
	})
}
