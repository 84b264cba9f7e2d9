package image

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"golang.org/x/sys/unix"
)

// host is a tmpfs that holds snapshots, mounts and a cache.
type host struct {
	*testing.T
	dir   string
	cache Cache
}

func newHost(t *testing.T) host {
	h := host{T: t, dir: t.TempDir()}
	if err := unix.Mount("tmpfs", h.dir, "tmpfs", 0, ""); err != nil {
		t.Skipf("this needs root, as `make test-unit` has: %v", err)
	}
	h.unmountLater(h.dir)
	h.cache = Cache{Dir: filepath.Join(h.dir, "cache"), MaxBytes: 1 << 30}
	return h
}

func (h host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h host) unmountLater(dir string) { h.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }) }

func (h host) newDir() string {
	dir, err := os.MkdirTemp(h.dir, "")
	h.must(err)
	return dir
}

// fill makes "dir/", "opaque/!", "whiteout!", "link->target" and "file=content" in dir, which it returns in full.
func (h host) fill(dir string, files ...string) string {
	h.Helper()
	if !filepath.IsAbs(dir) {
		dir = filepath.Join(h.dir, dir)
	}
	h.must(os.MkdirAll(dir, 0o755))
	for _, file := range files {
		name, content, regular := strings.Cut(file, "=")
		name, target, link := strings.Cut(name, "->")
		name, hides := strings.CutSuffix(name, "!")
		path := dir + "/" + name
		h.must(os.MkdirAll(filepath.Dir(path), 0o755))
		switch {
		case regular:
			h.must(os.WriteFile(path, []byte(content), 0o644))
		case link:
			h.must(os.Symlink(target, path))
		case hides && strings.HasSuffix(name, "/"):
			h.must(unix.Setxattr(path, "trusted.overlay.opaque", []byte("y"), 0))
		case hides:
			h.must(unix.Mknod(path, unix.S_IFCHR, 0))
		}
	}
	return dir
}

func (h host) layer(files ...string) string { return h.fill(h.newDir(), files...) }

func (h host) overlay(target string, options ...string) string {
	h.Helper()
	h.must(unix.Mount("overlay", target, "overlay", 0, strings.Join(options, ",")))
	h.unmountLater(target)
	return target
}

// container mounts a root as containerd does.
func (h host) container(lowers ...string) (mountpoint string, root Root) {
	h.Helper()
	options := []string{"index=off", "workdir=" + h.newDir(), "upperdir=" + h.layer(), "lowerdir=" + strings.Join(lowers, ":")}
	mountpoint = h.overlay(h.newDir(), options...)
	root, err := Find(mountpoint, options, "id")
	h.must(err)
	return mountpoint, root
}

func (h host) disks(root Root, most int) []string {
	h.Helper()
	disks, err := h.cache.Disks(h.Context(), root, most, h.newDir())
	h.must(err)
	return disks
}

func (h host) diskOf(lowers ...string) string {
	h.Helper()
	_, root := h.container(lowers...)
	return h.disks(root, 1)[0]
}

func (h host) loopMount(disk string) string {
	h.Helper()
	if known, _ := os.ReadFile("/proc/filesystems"); !strings.Contains(string(known), "erofs") {
		h.Skip("this needs a kernel with EROFS loaded")
	}
	loop, err := mount.SetupLoop(disk, mount.LoopParams{Readonly: true, Autoclear: true})
	if err != nil {
		h.Skipf("this needs a loop device: %v", err)
	}
	defer loop.Close() //nolint:errcheck // The mount holds the device.
	dir := h.newDir()
	h.must(unix.Mount(loop.Name(), dir, "erofs", unix.MS_RDONLY, ""))
	h.unmountLater(dir)
	return dir
}

// guest stacks disks as the agent does.
func (h host) guest(disks []string) string {
	h.Helper()
	var lowers []string
	for _, disk := range disks {
		lowers = append(lowers, h.loopMount(disk))
	}
	return h.overlay(h.newDir(), "lowerdir="+strings.Join(append(lowers, h.layer()), ":"))
}

// describe returns all that a program can learn of each file below dir.
func (h host) describe(dir string) map[string]string {
	h.Helper()
	files, firstName, buffer := map[string]string{}, map[[2]uint64]string{}, make([]byte, maxXattrBytes)
	h.must(filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		var stat unix.Stat_t
		if err != nil || path == dir || unix.Lstat(path, &stat) != nil {
			return err
		}
		name := path[len(dir)+1:]
		about := fmt.Sprintf("%v %o %d:%d %x %v", entry.Type(), stat.Mode, stat.Uid, stat.Gid, stat.Rdev, stat.Mtim)
		if entry.Type().IsRegular() {
			content, err := os.ReadFile(path)
			h.must(err)
			about += fmt.Sprintf(" %d %x", stat.Size, sha256.Sum256(content))
		}
		if id := [2]uint64{stat.Dev, stat.Ino}; !entry.IsDir() {
			if firstName[id] == "" {
				firstName[id] = name
			}
			target, _ := os.Readlink(path)
			about += " " + firstName[id] + " " + target
		}
		size, err := unix.Llistxattr(path, buffer)
		h.must(err)
		for _, attribute := range slices.Sorted(strings.SplitSeq(string(buffer[:size]), "\x00")) {
			if size, err := unix.Lgetxattr(path, attribute, buffer); err == nil && attribute != "security.selinux" {
				about += fmt.Sprintf(" %s=%q", attribute, buffer[:size])
			}
		}
		files[name] = about
		return nil
	}))
	return files
}

func (h host) sameTrees(got, want string) {
	h.Helper()
	found, wanted := h.describe(got), h.describe(want)
	if len(wanted) == 0 {
		h.Fatal("there is nothing to compare")
	}
	all := maps.Clone(found)
	maps.Copy(all, wanted)
	for name := range all {
		if found[name] != wanted[name] {
			h.Fatalf("%s is\n%.300s, not\n%.300s", name, found[name], wanted[name])
		}
	}
}

func (h host) sameFile(a, b string) bool {
	h.Helper()
	first, err := os.Stat(a)
	h.must(err)
	second, err := os.Stat(b)
	h.must(err)
	return os.SameFile(first, second)
}
