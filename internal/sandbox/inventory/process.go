package inventory

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

var (
	bootID = sync.OnceValue(func() string {
		id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, the start time must do.
		return string(bytes.TrimSpace(id))
	})
	ownStart = sync.OnceValue(func() string { return startOf(os.Getpid()) })
)

// startOf names the boot and the clock tick in which a process started, which tells it from a later one with the same
// PID. It is empty if /proc does not show the process.
func startOf(pid int) string {
	const startTimeField = 19 // counted from the one after the name, which may contain anything
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= startTimeField {
		return ""
	}
	return bootID() + ":" + fields[startTimeField]
}

// hasEnded reports whether the process that had pid and start is gone. If either start is unknown, only the PID counts.
func hasEnded(pid int, start string) bool {
	if now := startOf(pid); start != "" && now != "" {
		return now != start
	}
	return unix.Kill(pid, 0) == unix.ESRCH
}

// killIf sends SIGKILL to a process if its user passes a check. A handle on the process keeps the signal from reaching a
// later one with the same PID.
func killIf(pid int, isOurs func(uid int) bool) {
	process, err := os.FindProcess(pid)
	if err != nil {
		return
	}
	defer process.Release() //nolint:errcheck // It never fails.
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\nUid:")
	var uid int
	if _, err := fmt.Sscan(rest, &uid); err == nil && isOurs(uid) {
		_ = process.Kill() // It may have exited.
	}
}
