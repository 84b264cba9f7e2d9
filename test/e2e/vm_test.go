//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"github.com/agentvm/agentvm/internal/ops/doctor"
)

func TestContainerHasItsOwnKernelInAConfinedVMM(t *testing.T) {
	r := onAgentvm(t)
	c := r.start()
	if release := c.sh("uname -r"); !strings.HasSuffix(release, "-agentvm") {
		r.Errorf("the container's kernel is %s", release)
	}
	r.contains("the guest's kernel", c.sh("cat /proc/filesystems; ls /proc/self/ns /proc/sysvipc /proc/sys/fs/inotify /proc/sys/net; grep Seccomp: /proc/1/status"),
		"cgroup2", "overlay", "fuse", "erofs", "ext4", "user", "time", "shm", "max_user_watches", "ipv6", "netfilter", "Seccomp")
	r.equal("the buckets and the limit of its connection table", c.sh("cd /proc/sys/net/netfilter; cat nf_conntrack_buckets nf_conntrack_max"), "8192\n65536")

	s := r.sandbox(c.ID())
	r.equal("the summary", fmt.Sprintln(s.Status, s.VMM, s.Boot, s.VCPUs, s.Memory>>20), "running "+vmm+" warm 2 2048\n")
	r.equal("the task's PID", s.TaskPID, int(c.Pid()))
	r.contains("agentvm ls", r.must("agentvm", "ls"), c.ID(), "running", "2Gi", "warm")
	r.equal("whether ls says emulated", strings.Contains(r.must("agentvm", "ls"), "(emulated)"), s.Emulated)

	if uid := statusField(s.VMMPID, "Uid"); uid == "0" || uid == statusField(r.sandbox(r.start().ID()).VMMPID, "Uid") {
		r.Errorf("the VMM's user %s is not its own", uid)
	}
	r.equal("the VMM's capabilities", statusField(s.VMMPID, "CapEff"), "0000000000000000")
	r.equal("the VMM's network namespace", link(proc(s.VMMPID, "ns/net")), link(proc(s.TaskPID, "ns/net")))
	r.contains("the VMM's cgroup", read(proc(s.VMMPID, "cgroup")), "/default/"+c.ID())
	if link(proc(s.TaskPID, "ns/net")) == link("/proc/self/ns/net") {
		r.Error("the task is in the host's network namespace")
	}
	if _, err := os.Stat(proc(s.VMMPID, "root/etc")); vmm == "firecracker" && err == nil {
		r.Error("Firecracker is not in a jail")
	}
}

func TestClonesOfATemplateHaveTheirOwnTimeAndEntropy(t *testing.T) {
	r := onAgentvm(t)
	seen := map[string]bool{}
	for range 3 {
		before := time.Now().Unix()
		words := strings.Fields(r.must(r.ctrRun(nil, "sh", "-c", "date +%s; head -c16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id")...))
		if clock := int64(r.number(words[0])); clock < before-1 || clock > time.Now().Unix()+1 {
			r.Errorf("the guest's clock read %d, during a run that began at %d", clock, before)
		}
		seen[words[1]], seen[words[3]] = true, true
	}
	r.equal("the number of different random values", len(seen), 6)
}

// When a slice's properties change, systemd turns off the controllers that none of its own units in that slice needs.
func TestHostLimitsOutlastAChangeToTheirSlice(t *testing.T) {
	const parent = "/sys/fs/cgroup/default/cgroup.subtree_control"
	if read("/sys/fs/cgroup/cgroup.controllers") == "" {
		t.Skip("only under cgroup v2 can a parent take a controller away")
	}
	r := onAgentvm(t)
	c := r.start(oci.WithMemoryLimit(128<<20), oci.WithCPUCFS(90_000, 100_000))
	for _, controller := range []string{"memory", "cpu", "pids"} {
		limit := func() string { return read("/sys/fs/cgroup/default/" + c.ID() + "/" + controller + ".max") }
		before := limit()
		r.number(strings.Fields(before)[0])
		_ = os.WriteFile(parent, []byte("-"+controller), 0) // systemd goes on after a refusal too.
		r.equal("the host's limit on "+controller, limit(), before)
	}
}

func TestLimitsSizeTheVMAndItsCgroup(t *testing.T) {
	r := onAgentvm(t)
	c := r.start(withCgroupfs, oci.WithMemoryLimit(128<<20), oci.WithCPUCFS(90_000, 100_000), oci.WithPidsLimit(20))
	s := r.sandbox(c.ID())
	r.equal("the shape", fmt.Sprint(s.VCPUs, s.Memory>>20), "1 256")
	r.equal("the guest's limits", c.sh("cd /sys/fs/cgroup; cat memory.max cpu.max pids.max"), "134217728\n90000 100000\n20")
	r.equal("the host's CPU quota", strings.Fields(cgroupFile(c.ID(), "cpu.max", "cpu.cfs_quota_us"))[0], "90000")
	r.equal("the host's process limit", cgroupFile(c.ID(), "pids.max", "pids.max"), "256")
	if host := r.number(cgroupFile(c.ID(), "memory.max", "memory.limit_in_bytes")) >> 20; host <= 128 || host > 720 {
		r.Errorf("the host's memory limit is %d MiB", host)
	}
	c.refuses("for i in $(seq 30); do sleep 1000 >/dev/null 2>&1 & done", "can't fork")
}

func TestContainersThatStartTogetherShareOneTemplate(t *testing.T) {
	r := onAgentvm(t)
	state := r.TempDir()
	flags := []string{"--runtime-config-path", r.settings(fmt.Sprintf("state_dir = %q", state))}
	var group sync.WaitGroup
	for range 3 {
		cmd := r.command(r.ctrRun(flags, "echo", "ran")...)
		group.Go(func() {
			if output, err := cmd.CombinedOutput(); err != nil || string(output) != "ran\n" {
				r.Errorf("%v: %s", err, output)
			}
		})
	}
	group.Wait()
	templates, _ := filepath.Glob(state + "/templates/*/manifest.json")
	r.equal("the number of templates", len(templates), 1)
	r.equal("the number of jails", countEntries(state+"/jails"), 0)
}

func TestTemplatesCanBeTurnedOff(t *testing.T) {
	r := onAgentvm(t)
	state := r.TempDir()
	r.equal("the output", r.must(r.ctrRun([]string{"--runtime-config-path", r.settings(fmt.Sprintf("state_dir = %q", state), "templates = false")}, "echo", "ran")...), "ran")
	r.equal("the number of templates", countEntries(state+"/templates"), 0)
}

func TestDamagedTemplateMeansAColdBoot(t *testing.T) {
	r := onAgentvm(t)
	for name, damage := range map[string]func(dir string) error{
		"a changed state": func(dir string) error { return os.WriteFile(dir+"/state", []byte("junk"), 0o400) },
		// The manifest cannot detect this damage, so it shows only when the guest does not answer.
		"memory that is gone, with its size and time kept": func(dir string) error {
			info, err := os.Stat(dir + "/memory")
			r.check(err)
			r.check(os.Truncate(dir+"/memory", 0))
			r.check(os.Truncate(dir+"/memory", info.Size()))
			return os.Chtimes(dir+"/memory", info.ModTime(), info.ModTime())
		},
	} {
		// Releases that other tests have installed have separate templates.
		dirs, _ := filepath.Glob("/var/lib/agentvm/templates/*-2cpu-2048mib-*[^k]")
		for _, dir := range dirs {
			r.check(damage(dir))
		}
		for _, boot := range []string{"cold", "warm"} {
			c := r.start()
			r.equal("the boot after "+name, r.sandbox(c.ID()).Boot, boot)
			c.end()
		}
	}
}

func (r *rig) doctor(args ...string) (results map[string]doctor.Result, status int) {
	o := r.try(append([]string{"agentvm", "doctor", "--json"}, args...)...)
	var list []doctor.Result
	r.check(json.Unmarshal([]byte(o.stdout), &list))
	results = map[string]doctor.Result{}
	for _, result := range list {
		results[result.Name] = result
		if slices.Contains([]string{doctor.Warn, doctor.Fail}, result.Status) && result.Fix == "" {
			r.Errorf("%+v has no fix", result)
		}
	}
	return results, o.status
}

func TestDoctorBootsAGuest(t *testing.T) {
	r := onAgentvm(t)
	results, status := r.doctor()
	r.equal(fmt.Sprint("the status of ", results), status, 0)
	r.contains("the boot check", results["boot"].Detail, "-agentvm")
}

func TestDoctorTellsAnOrdinaryUserToUseSudo(t *testing.T) {
	r := onAgentvm(t)
	program, err := os.Open(inCheckout("build/bin/agentvm")) // The user may be unable to reach its directory.
	r.check(err)
	defer func() { _ = program.Close() }()
	cmd := r.command("/proc/self/fd/3", "doctor")
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{program}, &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	got := r.finish(cmd)
	r.equal("the status", got.status, 1)
	r.contains("the advice", got.stdout, "sudo agentvm doctor")
	r.equal("the number of fixes in "+got.stdout, strings.Count(got.stdout, "fix:"), 1)
}

func TestFreedMemoryReturnsToTheHost(t *testing.T) {
	r := onAgentvm(t)
	c := r.start()
	pid := r.sandbox(c.ID()).VMMPID
	// RSS is the wrong measure here: it grows as the guest reads its table of pages, which the host keeps in memory either way.
	resident := func() int {
		if vmm == "firecracker" {
			return r.number(r.must("awk", `$1 == "RssAnon:" { print $2 }`, proc(pid, "status"))) >> 10
		}
		const guestsMemory = "fd/5"
		return r.number(r.must("stat", "-Lc", "%b", proc(pid, guestsMemory))) >> 11
	}
	c.sh("dd if=/dev/zero of=/dev/shm/fill bs=1M count=60")
	full := resident()
	c.sh("rm /dev/shm/fill")
	held := r.number(c.sh(`awk '$1 == "count:" { pages += $2 } END { print pages }' /proc/zoneinfo`))
	if held > 2048 {
		r.Fatalf("the guest's CPUs hold %d free pages, where the balloon cannot report them", held)
	}
	r.within(30*time.Second, "the VMM shrinks by half of what was freed", func() bool { return resident() < full-30 })
}

func TestLongHostKillsNothingWhenTheGuestIsAtItsLimit(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	dir := r.TempDir()
	r.must("truncate", "-s", fmt.Sprint(scaled(4<<30)), dir+"/data")
	c := r.startWith(cio.NullIO, python, oci.WithMemoryLimit(1<<30), bind(dir, "/data"))
	r.equal("the output", c.sh(fmt.Sprintf(`python3 -c '
held = b"x" * (%d << 20)
with open("/data/data", "rb") as f:
    while f.read(1 << 20): pass
print("done")'`, scaled(900))), "done")
}

// An emulator can go on running code that another CPU has replaced, such as the breakpoint that a kernel sets meanwhile.
func TestGuestSurvivesTheSwitchingOfKernelFeatures(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	r.startOnline(busybox).probes(fmt.Sprint("switches ", scaled(1000)), fmt.Sprint(scaled(1000)))
}
