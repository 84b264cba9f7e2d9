package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// removeTimeout fits in the five seconds that containerd gives a shim's delete.
const removeTimeout = 3 * time.Second

// Remove kills every process in the group and below it, waits for them to go,
// and removes the group. Its parents stay. A group that is absent is no error.
func (g *Group) Remove() error {
	deadline := time.Now().Add(removeTimeout)
	// v1 has no event for a cgroup becoming empty.
	for pause := 500 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		var failed error
		var busy []string
		for _, m := range g.members {
			if m.unified {
				_ = unix.Rmdir(m.home()) // If it stays, the group is busy.
			}
			if err := unix.Rmdir(m.dir); err == unix.EBUSY {
				busy = append(busy, subtree(m.dir)...)
			} else if err != nil && err != unix.ENOENT {
				failed = errors.Join(failed, fmt.Errorf("remove cgroup %s: %w", m.dir, err))
			}
		}
		if len(busy) == 0 {
			return failed
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("remove cgroup %s: still in use %v after SIGKILL", busy[0], removeTimeout)
		}
		if err := kill(busy); err != nil {
			return err
		}
		time.Sleep(pause)
		for _, dir := range slices.Backward(busy) {
			_ = unix.Rmdir(dir) // the next round finds what is left
		}
	}
}

// subtree lists dir and the cgroups below it, parents first.
func subtree(dir string) []string {
	var dirs []string
	_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			dirs = append(dirs, path)
		}
		return nil
	})
	return dirs
}

func pidsIn(dirs []string) (pids []int) {
	for _, dir := range dirs {
		procs, _ := read(dir, "cgroup.procs")
		for field := range strings.FieldsSeq(procs) {
			// A process outside our PID namespace is listed as 0.
			if pid, _ := strconv.Atoi(field); pid > 0 {
				pids = append(pids, pid)
			}
		}
	}
	slices.Sort(pids)
	return slices.Compact(pids)
}

func kill(dirs []string) error {
	visiting.Lock()
	defer visiting.Unlock()
	pids := pidsIn(dirs)
	// A path such as /system.slice would take the node's daemons with it.
	if slices.Contains(pids, os.Getpid()) {
		return fmt.Errorf("remove cgroup %s: it holds this process, so it is not a sandbox's own", dirs[0])
	}
	for _, pid := range pids {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	for _, dir := range dirs {
		// Each file exists in one kind of hierarchy. The first outruns a fork,
		// and without the second a task frozen by v1 cannot die.
		_ = write(dir, "cgroup.kill", "1")
		_ = write(dir, "freezer.state", "THAWED")
	}
	return nil
}
