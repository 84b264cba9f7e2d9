// Package cgroup manages the host cgroup that holds a sandbox's VMM and helper
// processes, on cgroup v1, v2 and hybrid hosts.
//
// It writes the files itself. The managers of opencontainers/cgroups and
// containerd/cgroups move a process after it has started, which takes the
// kernel's global migration lock, and their systemd support links D-Bus.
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
	"syscall"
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

// leaf is the child of a v2 group that holds its processes, so that the group
// can hand its controllers down. No parent can then turn them off, which
// systemd tries whenever a slice changes, and which would lift every limit.
const leaf = "vm"

// visiting is held while one of our threads is inside a group, so that nothing
// here mistakes that group for this process's own.
var visiting sync.Mutex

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
	visiting.Lock()
	defer visiting.Unlock()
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

// home is where the processes are.
func (m member) home() string {
	if m.unified {
		return filepath.Join(m.dir, leaf)
	}
	return m.dir
}

func (m member) create() error {
	parent := m.mount
	for name := range strings.SplitSeq(strings.TrimPrefix(m.home(), m.mount+"/"), "/") {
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

// delegate offers our controllers to the children of a v2 cgroup. A refusal
// matters only if a limit needs that controller, and Set reports it then.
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
	// Below the true root, a cgroup with processes would accept cpu or pids
	// and become a thread root, whose children no process can join.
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

// inheritCpuset fills a v1 cpuset, which is born empty and admits no task.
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
	original := cmd.SysProcAttr
	defer func() { cmd.SysProcAttr = original }()

	var legacy []member
	for _, m := range g.members {
		if !m.unified {
			legacy = append(legacy, m)
			continue
		}
		fd, err := unix.Open(m.home(), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("open cgroup %s: %w", m.dir, err)
		}
		defer func() { _ = unix.Close(fd) }()
		var attr syscall.SysProcAttr
		if original != nil {
			attr = *original
		}
		attr.UseCgroupFD, attr.CgroupFD = true, fd
		cmd.SysProcAttr = &attr
	}
	if len(legacy) == 0 {
		return cmd.Start()
	}
	return startFromInside(legacy, cmd)
}

// startFromInside moves the calling thread into v1 cgroups for the fork. The
// kernel skips its global lock only for a thread that names itself as "0".
func startFromInside(members []member, cmd *exec.Cmd) (err error) {
	visiting.Lock()
	defer visiting.Unlock()
	runtime.LockOSThread()

	var homes []string
	defer func() {
		var stuck error
		for _, home := range homes {
			stuck = errors.Join(stuck, write(home, "tasks", "0"))
		}
		if stuck == nil {
			runtime.UnlockOSThread()
			return
		}
		// The thread stays locked, so that it ends with its goroutine.
		if err == nil {
			_ = cmd.Process.Kill()
			_, _ = cmd.Process.Wait()
		}
		err = errors.Join(err, fmt.Errorf("leave cgroup: %w", stuck))
	}()
	for _, m := range members {
		home, err := m.dirOf(unix.Gettid())
		if err != nil {
			return err
		}
		if err := write(m.dir, "tasks", "0"); err != nil {
			return fmt.Errorf("enter cgroup: %w", err)
		}
		homes = append(homes, home)
	}
	return cmd.Start()
}

// OOMKills counts the group's processes that the host's OOM killer has ended.
// It is 0 without a memory controller.
func (g *Group) OOMKills() uint64 {
	c := g.controller("memory")
	file := "memory.oom_control"
	if c.unified {
		file = "memory.events"
	}
	for line := range strings.SplitSeq(c.get(file), "\n") {
		if count, ok := strings.CutPrefix(line, "oom_kill "); ok {
			kills, _ := strconv.ParseUint(count, 10, 64)
			return kills
		}
	}
	return 0
}

// CPUTime is what the group's processes have used, or 0 if it has gone.
func (g *Group) CPUTime() time.Duration {
	c := g.controller("cpuacct")
	if !c.unified {
		nanos, _ := strconv.ParseInt(c.get("cpuacct.usage"), 10, 64)
		return time.Duration(nanos)
	}
	var micros int64
	_, _ = fmt.Sscanf(c.get("cpu.stat"), "usage_usec %d", &micros)
	return time.Duration(micros) * time.Microsecond
}

// Throttles counts the times that the group has used up its CPU quota.
func (g *Group) Throttles() (count uint64) {
	_, rest, _ := strings.Cut(g.controller("cpu").get("cpu.stat"), "nr_throttled ")
	_, _ = fmt.Sscan(rest, &count)
	return count
}

func read(dir, file string) (string, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	return strings.TrimSpace(string(data)), err
}

// write omits O_CREAT, with which a missing file would read as "permission denied".
func write(dir, file, value string) error {
	path := filepath.Join(dir, file)
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		// Lowering a memory limit gives up on any signal, Go's preemption included.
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
