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

// Remove kills every process in the group and its descendants, waits for them to exit, and removes the group but not its parents.
// A missing group is not an error.
func (g *Group) Remove() error {
	deadline := time.Now().Add(removeTimeout)
	// v1 has no event for a cgroup becoming empty.
	for pause := 500 * time.Microsecond; ; pause = min(2*pause, 20*time.Millisecond) {
		var failed error
		var busy []string
		for _, m := range g.members {
			if m.unified {
				_ = unix.Rmdir(m.processDir()) // If this fails, the next rmdir reports EBUSY.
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
			_ = unix.Rmdir(dir) // The next round retries what is left.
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
	threadMoveMu.Lock()
	defer threadMoveMu.Unlock()
	pids := pidsIn(dirs)
	// Guard against a path such as /system.slice, which would kill the node's daemons.
	if slices.Contains(pids, os.Getpid()) {
		return fmt.Errorf("remove cgroup %s: it holds this process, so it is not a sandbox's own", dirs[0])
	}
	for _, pid := range pids {
		_ = unix.Kill(pid, unix.SIGKILL)
	}
	for _, dir := range dirs {
		// cgroup.kill (v2) also catches processes that are forking. A task frozen by v1 cannot die until it is thawed.
		_ = write(dir, "cgroup.kill", "1")
		_ = write(dir, "freezer.state", "THAWED")
	}
	return nil
}
