package image

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMountShowsMaskedPathsAsEmptyAndLeavesOutTheWritableLayer(t *testing.T) {
	h := newHost(t)
	image := h.layer("etc/kept=1", "run/other=2", "etc/secret=3", "run/keys/key=4")
	h.must(errors.Join(os.Chown(image+"/etc", 5, 6), unix.Chmod(image+"/run/keys", 0o1750)))
	mountpoint, root := h.container(image)
	h.fill(mountpoint, "written=5")

	tree, err := root.Mount(h.newDir(), []string{"etc/secret", "run/keys", "written"})
	h.must(err)
	defer func() { h.must(tree.Close()) }()
	top := fmt.Sprint("/proc/self/fd/", tree.Fd(), "/")
	for path, content := range map[string]string{"etc/kept": "1", "run/other": "2", "etc/secret": ""} {
		if got, err := os.ReadFile(top + path); string(got) != content || err != nil {
			t.Errorf("%s has %q: %v", path, got, err)
		}
	}
	for _, path := range []string{"run/keys/key", "written"} {
		if _, err := os.Lstat(top + path); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("%s gives %v", path, err)
		}
	}
	for _, path := range []string{"etc", "run/keys"} {
		var got, want unix.Stat_t
		h.must(errors.Join(unix.Stat(top+path, &got), unix.Stat(image+"/"+path, &want)))
		if got.Mode != want.Mode || got.Uid != want.Uid || got.Gid != want.Gid || got.Mtim != want.Mtim {
			t.Errorf("%s is %+v, and in the image %+v", path, got, want)
		}
	}
}
