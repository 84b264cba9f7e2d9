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
		id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, only the start time is compared.
		return string(bytes.TrimSpace(id))
	})
	ownStart = sync.OnceValue(func() string { return startOf(os.Getpid()) })
)

// startOf returns the boot ID and clock tick at which a process started, which distinguish it from a later process with the same
// PID. It is empty if /proc does not show the process.
func startOf(pid int) string {
	const startTimeField = 19 // counted from the field after the name, which may contain anything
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

// killIf sends SIGKILL to a process if isOurs accepts its uid. A pidfd keeps the signal from reaching a later process with the
// same PID.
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
