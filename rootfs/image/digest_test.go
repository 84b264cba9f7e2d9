package image

import (
	"errors"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func (h host) digestOf(lowers ...string) string {
	h.Helper()
	mountpoint, root := h.container(lowers...)
	h.fill(mountpoint, "own="+mountpoint)
	sum, err := h.cache.Digest(h.Context(), root)
	h.must(err)
	return sum
}

func (h host) sample() string { return h.layer("dir/a=1", "dir/b=1", "link->dir") }

func TestTheDigestIgnoresHowAnImageWasUnpacked(t *testing.T) {
	h := newHost(t)
	want := h.digestOf(h.sample())
	other := h.layer("dir/a=1", "link->dir")
	h.must(errors.Join(os.Link(other+"/dir/a", other+"/dir/b"), os.Chmod(other, 0o750), os.Chtimes(other+"/dir/a", time.Time{}, time.Unix(1, 0))))
	built := h.sample()
	for name, got := range map[string]string{
		"other links and times": h.digestOf(other),
		"layers":                h.digestOf(h.layer("gone!", "dir/a=1"), h.layer("gone=1", "dir/a=0", "dir/b=1", "link->dir")),
		"EROFS":                 h.digestOf(h.loopMount(h.diskOf(built))),
		"from a build":          h.digestOf(built),
	} {
		if got != want {
			t.Errorf("%s: the digest is %s, not %s", name, got, want)
		}
	}
}

func TestTheDigestFollowsContent(t *testing.T) {
	h := newHost(t)
	seen := map[string]string{h.digestOf(h.sample()): "nothing"}
	for name, change := range map[string]func(string) error{
		"content":    func(d string) error { return os.WriteFile(d+"/dir/a", []byte("2"), 0) },
		"name":       func(d string) error { return os.Rename(d+"/dir/b", d+"/dir/c") },
		"place":      func(d string) error { return os.Rename(d+"/link", d+"/dir/link") },
		"mode":       func(d string) error { return unix.Chmod(d+"/dir/a", 0o4644) },
		"owner":      func(d string) error { return os.Chown(d+"/dir", 1, 0) },
		"target":     func(d string) error { return errors.Join(os.Remove(d+"/link"), os.Symlink("rid", d+"/link")) },
		"capability": func(d string) error { return unix.Setxattr(d+"/dir/a", "security.capability", []byte(netRaw), 0) },
	} {
		layer := h.sample()
		h.must(change(layer))
		sum := h.digestOf(layer)
		if seen[sum] != "" {
			t.Errorf("changing %s gives the digest of changing %s", name, seen[sum])
		}
		seen[sum] = name
	}
}

func TestTheDigestIsComputedOnce(t *testing.T) {
	h := newHost(t)
	layer := h.sample()
	want := h.digestOf(layer)
	h.fill(layer, "dir/a=only a second walk would see this")
	if got := h.digestOf(layer); got != want {
		t.Error("the image was walked again")
	}
}
