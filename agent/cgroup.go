package agent

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/wire"
)

// cgroup is the directory of a container's cgroup.
type cgroup string

func cgroupOf(container string) cgroup {
	return cgroup(cgroupRoot + wire.CgroupParent + "/" + container)
}

// allContainers is the parent of the containers' cgroups.
const allContainers = cgroup(cgroupRoot + wire.CgroupParent)

// limitPod limits the memory of all containers together, so that the guest reclaims the cache of earlier containers before it
// reaches the host's limit on the pod. It adds 4 MiB for the pause container, which the pod's limit does not count.
func limitPod(bytes int64) error {
	if bytes == 0 {
		return nil
	}
	return allContainers.write("memory.max", strconv.FormatInt(bytes+4<<20, 10))
}

func (c cgroup) path(file string) string { return string(c) + "/" + file }

func (c cgroup) write(file, value string) error {
	return os.WriteFile(c.path(file), []byte(value), 0)
}

func (c cgroup) stats() (map[string]string, error) {
	files := map[string]string{}
	for _, name := range []string{
		"cpu.stat", "memory.current", "memory.events", "memory.max", "memory.peak", "memory.stat",
		"pids.current", "pids.max",
	} {
		content, err := os.ReadFile(c.path(name))
		if err != nil {
			return nil, err
		}
		files[name] = string(content)
	}
	return files, nil
}

// signal signals every process in the cgroup, and in any cgroups that the workload has created below it.
func (c cgroup) signal(sig syscall.Signal) error {
	if sig == syscall.SIGKILL {
		return c.write("cgroup.kill", "1")
	}
	for _, pid := range c.processes() {
		_ = syscall.Kill(pid, sig) // The process may have exited meanwhile.
	}
	return nil
}

// processes lists the PIDs in the cgroup and its descendants. A deleted cgroup has no processes.
func (c cgroup) processes() (pids []int) {
	procs, _ := os.ReadFile(c.path("cgroup.procs"))
	for field := range strings.FieldsSeq(string(procs)) {
		if pid, _ := strconv.Atoi(field); pid > 1 {
			pids = append(pids, pid)
		}
	}
	entries, _ := os.ReadDir(string(c))
	for _, entry := range entries {
		if entry.IsDir() {
			pids = append(pids, cgroup(c.path(entry.Name())).processes()...)
		}
	}
	return pids
}

func (c cgroup) freeze(ctx context.Context, frozen bool) error {
	if !frozen {
		return c.write("cgroup.freeze", "0")
	}
	if err := c.write("cgroup.freeze", "1"); err != nil {
		return err
	}
	_, err := c.waitAbove(ctx, "cgroup.events", "frozen", 0)
	return err
}

func (c cgroup) oomKills() uint64 {
	content, _ := os.ReadFile(c.path("memory.events"))
	return counter(string(content), "oom_kill")
}

// waitAbove waits until a counter in an events file exceeds floor, and returns the counter.
func (c cgroup) waitAbove(ctx context.Context, file, key string, floor uint64) (value uint64, err error) {
	f, err := os.Open(c.path(file))
	if err != nil {
		return 0, err
	}
	defer closeAll(f)
	defer context.AfterFunc(ctx, func() { _ = f.SetReadDeadline(time.Unix(1, 0)) })()
	raw, err := f.SyscallConn()
	if err != nil {
		return 0, err
	}
	// The kernel wakes the file's pollers at each change, which makes Read call the function again.
	buf := make([]byte, 512)
	var readErr error
	err = raw.Read(func(fd uintptr) bool {
		var n int
		if n, readErr = syscall.Pread(int(fd), buf, 0); readErr != nil {
			return true
		}
		value = counter(string(buf[:n]), key)
		return value > floor
	})
	return value, errors.Join(err, readErr)
}

func counter(content, key string) uint64 {
	for line := range strings.Lines(content) {
		if rest, ok := strings.CutPrefix(line, key+" "); ok {
			value, _ := strconv.ParseUint(strings.TrimSpace(rest), 10, 64)
			return value
		}
	}
	return 0
}
