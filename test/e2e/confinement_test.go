//go:build e2e

package e2e

import (
	"encoding/base64"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// ofEveryThread returns the values of one field of /proc/PID/status across a process's threads.
func ofEveryThread(pid int, name string) string {
	var values []string
	threads, _ := filepath.Glob(proc(pid, "task/*/status"))
	for _, thread := range threads {
		if _, rest, found := strings.Cut(read(thread), "\n"+name+":"); found {
			line, _, _ := strings.Cut(rest, "\n")
			values = append(values, strings.Join(strings.Fields(line), " "))
		}
	}
	slices.Sort(values)
	return strings.Join(slices.Compact(values), " or ")
}

func sameFile(a, b string) bool {
	infoA, _ := os.Stat(a)
	infoB, _ := os.Stat(b)
	return os.SameFile(infoA, infoB)
}

func TestHostProcessesAreConfinedAsDocumented(t *testing.T) {
	r := onAgentvm(t)
	r.startWorld()
	c := r.startOnline(busybox)
	c.probes("lookup a.test. A udp "+resolver, good) // The first lookup starts the gateway.
	record, pids := r.sandbox(c.ID()), c.hostProcesses()
	const none = "0000000000000000"
	confined := map[string]struct {
		pid          int
		capabilities string
		ownPIDs      bool
		filtered     bool
		isRoot       func(root string) bool
	}{
		"VMM": {record.VMMPID, none, true, true, func(root string) bool {
			return vmm == "qemu" && sameFile(root, "/") || strings.HasPrefix(jailOf(root), "/var/lib/agentvm/jails/")
		}},
		// CHOWN, DAC_OVERRIDE, FOWNER, FSETID, SETGID, SETUID and SETFCAP
		"file server": {pids["agentvm-fs"], "00000000800000db", true, true, func(root string) bool {
			return countEntries(root) == countEntries(proc(pids["agentvm-fs"], "fd")) && exists(root+"/0") && !exists(root+"/etc")
		}},
		"gateway": {pids["agentvm-gateway"], none, true, true, func(root string) bool { return exists(root+"/") && countEntries(root) == 0 }},
		"anchor": {record.TaskPID, none, false, false, func(root string) bool {
			return sameFile(root, bundle(c.ID())+"/rootfs")
		}},
	}
	r.equal(fmt.Sprint("the number of processes in ", pids), len(pids), len(confined)+1)
	r.equal("the shim's user", statusField(record.ShimPID, "Uid"), "0")
	r.equal("whether the shim is in the container's cgroup", strings.Contains(read(proc(record.ShimPID, "cgroup")), c.ID()), false)

	users := map[int]bool{}
	for name, want := range confined {
		t.Run(name, func(t *testing.T) {
			r, pid := &rig{T: t}, want.pid
			uid := r.number(statusField(pid, "Uid"))
			if uid>>24 != 0x70 || users[uid] {
				r.Errorf("its user %#x is not its own", uid)
			}
			users[uid] = true
			ids := fmt.Sprint(uid, uid, uid, uid)
			if name == "file server" {
				ids = fmt.Sprint(uid, uid, uid, 0) // It creates files as the guest's users, including root.
			}
			r.equal("its users", ofEveryThread(pid, "Uid"), ids)
			r.equal("its groups", ofEveryThread(pid, "Gid"), ids)
			r.equal("whether it is in root's group", slices.Contains(strings.Fields(ofEveryThread(pid, "Groups")), "0"), false)
			r.equal("its permitted capabilities", ofEveryThread(pid, "CapPrm"), want.capabilities)
			r.equal("its ambient capabilities", ofEveryThread(pid, "CapAmb"), none)
			r.equal("whether it has its own PID namespace", link(proc(pid, "ns/pid")) != link("/proc/self/ns/pid"), want.ownPIDs)
			r.equal("whether its root is right", want.isRoot(proc(pid, "root")), true)
			r.equal("its network namespace", link(proc(pid, "ns/net")), link(proc(record.TaskPID, "ns/net")))
			r.contains("its cgroups", read(proc(pid, "cgroup")), "/default/"+c.ID())
		})
		if !want.filtered {
			continue
		}
		t.Run(name+"'s seccomp filter", func(t *testing.T) {
			r := &rig{T: t, ctx: r.ctx}
			const allowsAll = 16 // Such a filter only checks the architecture.
			length, err := filterLength(want.pid)
			if err != nil {
				r.equal("the mode", ofEveryThread(want.pid, "Seccomp"), "2")
				t.Skipf("it has a filter, but this host does not let its rules be read: %v", err)
			}
			if name == "VMM" && vmm == "firecracker" && length <= allowsAll {
				r.equal("whether it was turned off", strings.Contains(read(proc(want.pid, "cmdline")), "seccomp"), false)
				results, _ := r.doctor()
				r.contains("what doctor says", results["boot"].Detail, "no seccomp filter")
				t.Skipf("this build of Firecracker has NO seccomp rules (%d instructions): only the official release has them", length)
			}
			r.equal(fmt.Sprint("whether its ", length, " instructions have rules"), length > allowsAll, true)
			r.equal("the mode", ofEveryThread(want.pid, "Seccomp"), "2")
			r.equal("whether it can gain no privileges", ofEveryThread(want.pid, "NoNewPrivs"), "1")
		})
	}
}

// filterLength counts the instructions of a process's seccomp filter. /proc does not distinguish a filter that allows everything.
func filterLength(pid int) (int, error) {
	if statusField(pid, "Seccomp") == "0" {
		return 0, nil
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.PtraceSeize(pid); err != nil {
		return 0, err
	}
	defer unix.PtraceDetach(pid) //nolint:errcheck // It fails only if the process has gone.
	if err := unix.PtraceInterrupt(pid); err != nil {
		return 0, err
	}
	if _, err := unix.Wait4(pid, nil, unix.WALL, nil); err != nil {
		return 0, err
	}
	length, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(pid), 0, 0, 0, 0)
	if errno != 0 {
		return 0, fmt.Errorf("read the filter, for which the kernel needs CONFIG_CHECKPOINT_RESTORE: %w", errno)
	}
	return int(length), nil
}

// jailOf returns the jail that a process has as its root, if any.
func jailOf(root string) (jail string) {
	_ = filepath.WalkDir("/var/lib/agentvm/jails", func(path string, _ fs.DirEntry, _ error) error {
		if sameFile(path, root) {
			jail = path
		}
		return nil
	})
	return jail
}

func TestOnlyRootCanReadWhatIsStored(t *testing.T) {
	r := onAgentvm(t)
	w := r.startWorld()
	c := r.startOnline(busybox, small, withBlockRoot, r.withCredential(w))
	c.probes("fetch GET https://api.test/ bearer $TOKEN", "200")
	r.equal("the keys that the guest has", c.sh("cat /dev/agentvm/* | grep -c 'PRIVATE KEY' || true"), "0")

	// The operator's own directory is open to all, and only the files' modes protect them.
	open := "/tmp/" + newID()
	r.check(os.Mkdir(open, 0o755))
	r.undo("rm", "-rf", open)
	capturing := r.command("agentvm", "capture", c.ID(), "-o", open+"/live.pcapng")
	r.check(capturing.Start())
	defer func() { _, _ = capturing.Process.Kill(), capturing.Wait() }()
	r.within(5*time.Second, "the capture has begun", func() bool { return size(open+"/live.pcapng") > 0 })
	template := "/var/lib/agentvm/saved/_/" + r.saveTemplate(c.ID())
	r.must("ctr", "task", "checkpoint", "--image-path", open, c.ID())
	vmmUser := statusField(r.sandbox(c.ID()).VMMPID, "Uid")
	r.suspend(c.ID())

	authority := regexp.MustCompile(`"authority": *"([^"]*)"`).FindStringSubmatch(read(template + "/manifest.json"))
	key, _ := base64.StdEncoding.DecodeString(append(authority, "", "")[1])
	r.contains("the CA in the template", string(key), "PRIVATE KEY")
	stored := r.must("find", "/var/lib/agentvm", "/run/agentvm", "/etc/agentvm/secrets", open, "-type", "f", "-o", "-type", "s")
	r.contains("the stored files", stored, template+"/memory", "/templates/", "/suspended/memory", "/agentvm.checkpoint",
		c.ID()+"/capture.pcapng", "/live.pcapng", c.ID()+"/audit.jsonl", "/secrets/token", ".sock")

	// QEMU has no chroot, so also try to read the files as QEMU's user.
	public := r.write(open+"/public", "")
	for _, user := range []string{"65534", vmmUser} {
		const each = `for file; do [ ! -r "$file" ] && [ ! -w "$file" ] || echo "$file"; done`
		r.equal("what the user "+user+" can read or write", r.must(append(
			[]string{"setpriv", "--reuid", user, "--regid", user, "--clear-groups", "sh", "-c", each, "sh", public}, strings.Split(stored, "\n")...)...), public)
	}
}
