//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

func proc(pid int, file string) string { return fmt.Sprintf("/proc/%d/%s", pid, file) }

// statusField returns the first word of a line in /proc/PID/status.
func statusField(pid int, name string) string {
	_, rest, _ := strings.Cut(read(proc(pid, "status")), "\n"+name+":")
	return append(strings.Fields(rest), "")[0]
}

func link(path string) string {
	target, _ := os.Readlink(path)
	return target
}

func countEntries(dir string) int {
	entries, _ := os.ReadDir(dir)
	return len(entries)
}

// findProcess returns the first process whose command line has all the words, or 0.
func findProcess(words ...string) int {
next:
	for _, pid := range processes() {
		commandLine := "\x00" + read("/proc/"+pid+"/cmdline")
		for _, word := range words {
			if !strings.Contains(commandLine, word+"\x00") {
				continue next
			}
		}
		number, _ := strconv.Atoi(pid)
		return number
	}
	return 0
}

func findVMM() int { return max(findProcess("--api-sock"), findProcess("-nodefaults")) }

// cgroupFile reads a file of a container's cgroup on the host. v2 and v1 are the file's names in the two cgroup versions.
func cgroupFile(id, v2, v1 string) string {
	if text := read("/sys/fs/cgroup/default/" + id + "/" + v2); text != "" {
		return strings.TrimSpace(text)
	}
	controller, _, _ := strings.Cut(v1, ".")
	return strings.TrimSpace(read("/sys/fs/cgroup/" + controller + "/default/" + id + "/" + v1))
}

func (r *rig) number(text string) int {
	r.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(text))
	r.check(err)
	return n
}
