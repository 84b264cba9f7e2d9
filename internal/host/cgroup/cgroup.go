// Package cgroup manages the host cgroup that holds a sandbox's VMM and helper processes, on cgroup v1, v2 and hybrid hosts.
//
// It writes the files itself. The managers of opencontainers/cgroups and containerd/cgroups link D-Bus, and move a process after
// it has started, which takes the kernel's global migration lock. Using opencontainers/cgroups 0.1.2 for the limits alone would
// break partial updates on v2: a new CPU period lifts the quota, and a new quota resets the period. It also drops per-device I/O
// weights without an error on hosts that lack BFQ.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Group is one cgroup, in every hierarchy that the host has mounted.
type Group struct {
	members []member
}

// member is a group's directory in one hierarchy.
type member struct {
	hierarchy
	dir string
}

// leaf is the child of a v2 group that holds its processes, which lets the group enable controllers in its subtree_control. A
// parent then cannot disable them. systemd tries to whenever a slice changes, and that would lift every limit.
const leaf = "vm"

// threadMoveMu is held while a thread of this process is temporarily inside a v1 group. Code that looks up or kills a group's
// processes takes it too, so that it does not mistake this process for a member.
var threadMoveMu sync.Mutex

// Open resolves an OCI cgroupsPath: absolute, relative to the caller's cgroup
// (on v2, to its parent), or systemd's slice:prefix:name. It creates nothing.
func Open(cgroupsPath string) (*Group, error) {
	path, err := parsePath(cgroupsPath)
	if err != nil {
		return nil, fmt.Errorf("cgroups path %q: %w", cgroupsPath, err)
	}
	hierarchies, err := mounted(filepath.IsAbs(path))
	if err != nil {
		return nil, err
	}
	threadMoveMu.Lock()
	defer threadMoveMu.Unlock()
	g := &Group{}
	for _, h := range hierarchies {
		base := h.mount
		if !filepath.IsAbs(path) {
			if base, err = h.dirOf(os.Getpid()); err != nil {
				return nil, err
			}
			// A v2 cgroup that has processes cannot give controllers to children.
			if h.unified && base != h.mount {
				base = filepath.Dir(base)
			}
		}
		g.members = append(g.members, member{h, filepath.Join(base, path)})
	}
	return g, nil
}

// InUse reports whether there are processes in the group or below it.
func (g *Group) InUse() bool {
	return slices.ContainsFunc(subtree(g.members[0].dir), func(dir string) bool {
		procs, _ := read(dir, "cgroup.procs")
		return procs != ""
	})
}

// PIDs lists the processes in the group and below it that this PID namespace can see.
func (g *Group) PIDs() []int { return pidsIn(subtree(g.members[0].dir)) }

// Create makes the group and its parents. It can be repeated.
func (g *Group) Create() error {
	for _, m := range g.members {
		if err := m.create(); err != nil {
			return fmt.Errorf("create cgroup: %w", err)
		}
	}
	return nil
}

// processDir is the directory of the cgroup that contains the processes.
func (m member) processDir() string {
	if m.unified {
		return filepath.Join(m.dir, leaf)
	}
	return m.dir
}

func (m member) create() error {
	parent := m.mount
	for name := range strings.SplitSeq(strings.TrimPrefix(m.processDir(), m.mount+"/"), "/") {
		dir := filepath.Join(parent, name)
		if m.unified {
			delegate(parent)
		}
		if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if slices.Contains(m.controllers, "cpuset") {
			if err := inheritCpuset(parent, dir); err != nil {
				return err
			}
		}
		parent = dir
	}
	return nil
}

// delegate enables the controllers that limits need for the children of a v2 cgroup. It ignores failures: Set reports a missing
// controller if a limit needs it.
func delegate(dir string) {
	available, _ := read(dir, "cgroup.controllers")
	enabled, _ := read(dir, "cgroup.subtree_control")
	var missing []string
	for _, c := range []string{"cpu", "cpuset", "io", "memory", "pids"} {
		if slices.Contains(strings.Fields(available), c) && !slices.Contains(strings.Fields(enabled), c) {
			missing = append(missing, "+"+c)
		}
	}
	if len(missing) == 0 {
		return
	}
	// A non-root cgroup that contains processes would accept cpu or pids and become a thread root, whose children no process can
	// join.
	if _, err := read(dir, "cgroup.type"); err == nil {
		if procs, _ := read(dir, "cgroup.procs"); procs != "" {
			return
		}
	}
	if write(dir, "cgroup.subtree_control", strings.Join(missing, " ")) != nil {
		for _, c := range missing {
			_ = write(dir, "cgroup.subtree_control", c)
		}
	}
}

// inheritCpuset copies the parent's CPUs and memory nodes to a new v1 cpuset, which starts empty and so admits no task.
func inheritCpuset(parent, dir string) error {
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := read(dir, file)
		if err != nil {
			return err
		}
		if value != "" {
			continue
		}
		if value, err = read(parent, file); err != nil {
			return err
		}
		if err := write(dir, file, value); err != nil {
			return err
		}
	}
	return nil
}

// Start starts cmd inside the group. It forks on the calling thread, so cmd
// inherits any namespace that a locked caller has entered.
func (g *Group) Start(cmd *exec.Cmd) error {
	var v1Members []member
	for _, m := range g.members {
		if !m.unified {
			v1Members = append(v1Members, m)
			continue
		}
		fd, err := unix.Open(m.processDir(), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open cgroup %s: %w", m.dir, err)
		}
		defer func() { _ = unix.Close(fd) }()
		attr := valueOf(cmd.SysProcAttr) // A copy, since the caller may share the original.
		attr.UseCgroupFD, attr.CgroupFD = true, fd
		cmd.SysProcAttr = &attr
	}
	if len(v1Members) == 0 {
		return cmd.Start()
	}
	return startInV1(v1Members, cmd)
}

// startInV1 moves the calling thread into the v1 cgroups, forks, and moves the thread back. The kernel skips its global
// migration lock only when a thread moves itself by writing "0".
func startInV1(members []member, cmd *exec.Cmd) (err error) {
	threadMoveMu.Lock()
	defer threadMoveMu.Unlock()
	runtime.LockOSThread()

	var origins []string
	defer func() {
		var leaveErr error
		for _, origin := range origins {
			leaveErr = errors.Join(leaveErr, write(origin, "tasks", "0"))
		}
		if leaveErr == nil {
			runtime.UnlockOSThread()
			return
		}
		// The thread stays locked, so that it ends with its goroutine.
		if err == nil {
			_ = cmd.Process.Kill()
			_, _ = cmd.Process.Wait()
		}
		err = errors.Join(err, fmt.Errorf("leave cgroup: %w", leaveErr))
	}()
	for _, m := range members {
		origin, err := m.dirOf(unix.Gettid())
		if err != nil {
			return err
		}
		if err := write(m.dir, "tasks", "0"); err != nil {
			return fmt.Errorf("enter cgroup: %w", err)
		}
		origins = append(origins, origin)
	}
	return cmd.Start()
}

// OOMKills counts the group's processes that the host's OOM killer has ended.
// It is 0 without a memory controller.
func (g *Group) OOMKills() uint64 {
	c := g.controller("memory")
	if c.unified {
		return c.counter("memory.events", "oom_kill")
	}
	return c.counter("memory.oom_control", "oom_kill")
}

// CPUTime is the CPU time that the group's processes have used, or 0 if the group is gone.
func (g *Group) CPUTime() time.Duration {
	c := g.controller("cpuacct")
	if c.unified {
		return time.Duration(c.counter("cpu.stat", "usage_usec")) * time.Microsecond
	}
	nanos, _ := strconv.ParseInt(c.get("cpuacct.usage"), 10, 64)
	return time.Duration(nanos)
}

// Throttles counts the times that the group has used up its CPU quota.
func (g *Group) Throttles() uint64 { return g.controller("cpu").counter("cpu.stat", "nr_throttled") }

// counter reads a number from a file of "key value" lines, or returns 0.
func (c *controller) counter(file, key string) (count uint64) {
	_, rest, _ := strings.Cut("\n"+c.get(file), "\n"+key+" ")
	_, _ = fmt.Sscan(rest, &count)
	return count
}

func read(dir, file string) (string, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	return strings.TrimSpace(string(data)), err
}

// write omits O_CREAT, which would report a missing file as "permission denied".
func write(dir, file, value string) error {
	path := filepath.Join(dir, file)
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		// Any signal, including Go's preemption signal, interrupts the lowering of a memory limit.
		for err = unix.EINTR; err == unix.EINTR; {
			_, err = unix.Write(fd, []byte(value))
		}
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("write %q to %s: %w", value, path, err)
	}
	return nil
}
