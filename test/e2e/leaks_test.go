//go:build e2e

package e2e

import (
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// lastClean is the inventory after the previous test, which the next test reuses as its baseline.
var lastClean []string

// checkLeaksAtEnd records the host's state now, and compares against it after the test's other clean-ups.
func (r *rig) checkLeaksAtEnd() {
	before := lastClean
	if before == nil {
		before = hostItems()
	}
	logStart := len(read(envDir + "/containerd.log"))
	r.Cleanup(func() {
		var leaked []string
		for end := time.Now().Add(limit(5 * time.Second)); ; time.Sleep(limit(20 * time.Millisecond)) {
			lastClean = hostItems()
			leaked = slices.DeleteFunc(slices.Clone(lastClean), func(item string) bool { return slices.Contains(before, item) })
			if len(leaked) == 0 || time.Now().After(end) {
				break
			}
		}
		if len(leaked) > 0 {
			r.Errorf("left behind:\n%s", strings.Join(leaked, "\n"))
		}
		if logged := read(envDir + "/containerd.log")[logStart:]; r.Failed() || strings.Contains(logged, "panic:") {
			r.Errorf("containerd's log ends:\n%s", logged[max(0, len(logged)-3000):])
		}
	})
}

// hostItems lists what a container could leave on the host.
func hostItems() (items []string) {
	add := func(kind, item string) { items = append(items, kind+" "+item) }
	for _, pid := range processes() {
		// A test may restart a daemon, under a new PID.
		if name := strings.TrimSpace(read("/proc/" + pid + "/comm")); name != "containerd" && name != "dockerd" && name != "" {
			add("process", pid+" "+name)
		}
	}
	for line := range strings.Lines(read("/proc/self/mountinfo")) {
		add("mount", strings.Fields(line)[4])
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			add("cgroup", path)
		}
		return nil
	})
	links, _ := net.Interfaces()
	for _, link := range links {
		add("link", link.Name)
	}
	rules, _ := exec.Command("iptables-save").Output()
	for line := range strings.Lines(string(rules)) {
		if strings.HasPrefix(line, "-A") {
			add("rule", strings.TrimSpace(line))
		}
	}
	for _, pattern := range []string{
		"/var/lib/agentvm/jails/*", "/run/agentvm/*/*", "/run/containerd/s/*", "/run/netns/*",
		"/run/containerd/io.containerd.runtime.v2.task/*/*", "/var/lib/cni/networks/*/[0-9]*",
	} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			add("file", path)
		}
	}
	return items
}

func processes() (pids []string) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if name := entry.Name(); name[0] >= '0' && name[0] <= '9' {
			pids = append(pids, name)
		}
	}
	return pids
}
