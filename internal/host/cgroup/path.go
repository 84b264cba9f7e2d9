package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const mountRoot = "/sys/fs/cgroup"

// parsePath turns a cgroupsPath into a clean path that names a cgroup strictly
// below the one it starts from.
func parsePath(path string) (string, error) {
	if parts := strings.Split(path, ":"); len(parts) == 3 && !strings.Contains(parts[0], "/") {
		return systemdPath(parts[0], parts[1], parts[2])
	}
	if slices.Contains(strings.Split(path, "/"), "..") {
		return "", errors.New(`must not contain ".."`)
	}
	if path = filepath.Clean(path); path == "/" || path == "." {
		return "", errors.New("must name a cgroup of the container's own, not the root")
	}
	return path, nil
}

// systemdPath is where systemd would put the unit: a-b.slice is a child of a.slice.
func systemdPath(slice, prefix, name string) (string, error) {
	if name == "" || strings.Contains(prefix+name, "/") {
		return "", errors.New("want slice:prefix:name, with a name and no slashes")
	}
	if slice == "" {
		slice = "system.slice"
	}
	stem, ok := strings.CutSuffix(slice, ".slice")
	words := strings.Split(stem, "-")
	if stem == "-" {
		words = nil
	}
	if !ok || slices.Contains(words, "") {
		return "", fmt.Errorf("%q is not a systemd slice", slice)
	}
	path := "/"
	for i := range words {
		path = filepath.Join(path, strings.Join(words[:i+1], "-")+".slice")
	}
	if !strings.HasSuffix(name, ".slice") {
		name = prefix + "-" + name + ".scope"
	}
	return filepath.Join(path, name), nil
}

// hierarchy is one mounted cgroup filesystem.
type hierarchy struct {
	mount       string
	root        string // the cgroup at mount, as this process's cgroup namespace names it
	unified     bool
	controllers []string // v1 only: the mount options, among which are the controllers' names
}

// mounted lists the hierarchies. For an absolute path on a v2 host it skips the mount table, which is long on a busy node.
func mounted(absolute bool) ([]hierarchy, error) {
	v2Only := fsType(mountRoot) == unix.CGROUP2_SUPER_MAGIC
	if v2Only && absolute {
		return []hierarchy{{mount: mountRoot, unified: true}}, nil
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, fmt.Errorf("find cgroup mounts: %w", err)
	}
	var found []hierarchy
	// Backwards, because a later mount hides an earlier one.
	for _, m := range slices.Backward(mounts) {
		wanted := m.Mountpoint == mountRoot
		if !v2Only {
			t := fsType(m.Mountpoint)
			wanted = filepath.Dir(m.Mountpoint) == mountRoot && (t == unix.CGROUP_SUPER_MAGIC || t == unix.CGROUP2_SUPER_MAGIC)
		}
		if !wanted || slices.ContainsFunc(found, func(h hierarchy) bool { return h.mount == m.Mountpoint }) {
			continue
		}
		h := hierarchy{mount: m.Mountpoint, root: m.Root, unified: m.FSType == "cgroup2"}
		if !h.unified {
			h.controllers = strings.Split(m.VFSOptions, ",")
		}
		found = append(found, h)
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("no cgroup file system is mounted at %s", mountRoot)
	}
	return found, nil
}

func fsType(path string) int64 {
	var st unix.Statfs_t
	if unix.Statfs(path, &st) != nil {
		return 0
	}
	return st.Type
}

// dirOf finds the directory of the cgroup that contains the main thread or the calling thread, as tid says.
func (h hierarchy) dirOf(tid int) (string, error) {
	// /proc may belong to another PID namespace, so tid cannot be used in the path.
	file := "/proc/thread-self/cgroup"
	if tid == os.Getpid() {
		file = "/proc/self/cgroup"
	}
	table, err := os.ReadFile(file)
	if err != nil {
		return "", err
	}
	for line := range strings.SplitSeq(string(table), "\n") {
		fields := strings.SplitN(line, ":", 3)
		if len(fields) != 3 {
			continue
		}
		first, _, _ := strings.Cut(fields[1], ",")
		if (h.unified && first == "") || slices.Contains(h.controllers, first) {
			if dir := h.locate(fields[2], tid); dir != "" {
				return dir, nil
			}
		}
	}
	return "", fmt.Errorf("this process's cgroup is not visible under %s", h.mount)
}

// locate maps a path from /proc/PID/cgroup to its directory, or to "".
func (h hierarchy) locate(path string, tid int) string {
	if rest, ok := strings.CutPrefix(path+"/", strings.TrimSuffix(h.root, "/")+"/"); ok && !strings.HasPrefix(rest, "../") {
		return filepath.Join(h.mount, rest)
	}
	// A mount made outside this cgroup namespace has a root such as "/../..". That gives the depth of the namespace's root but
	// not its path, so search that depth for the thread.
	depth := strings.Count(h.root, "/..")
	for depth > 0 && strings.HasPrefix(path, "/../") {
		depth, path = depth-1, path[len("/.."):]
	}
	threads := "tasks"
	if h.unified {
		threads = "cgroup.threads"
	}
	candidates, _ := filepath.Glob(h.mount + strings.Repeat("/*", depth))
	for _, top := range candidates {
		dir := filepath.Join(top, path)
		if tids, _ := read(dir, threads); slices.Contains(strings.Fields(tids), strconv.Itoa(tid)) {
			return dir
		}
	}
	return ""
}
