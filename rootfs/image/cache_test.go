package image

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func (h host) cached(pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(h.cache.Dir, pattern))
	return paths
}

func TestContainersThatStartTogetherShareOneBuild(t *testing.T) {
	h := newHost(t)
	layer := h.layer("big=" + strings.Repeat("x", 8<<20))
	roots, disks := make([]Root, 16), make([][]string, 16)
	for i := range roots {
		_, roots[i] = h.container(layer)
	}
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	var all sync.WaitGroup
	errs := make([]error, len(roots))
	for i, root := range roots {
		dir := h.newDir()
		all.Go(func() { disks[i], errs[i] = h.cache.Disks(t.Context(), root, 1, dir) })
	}
	all.Wait()
	h.must(errors.Join(errs...))
	for _, got := range disks {
		if !h.sameFile(got[0], disks[0][0]) {
			t.Fatal("the image was built twice")
		}
	}
	if after, _ := os.ReadFile("/proc/self/mountinfo"); strings.Count(string(after), h.dir) != strings.Count(string(mounts), h.dir) {
		t.Error("the build left a mount")
	}
}

func TestWaitingAndBuildingCanBeCancelled(t *testing.T) {
	h := newHost(t)
	layer := h.layer("endless=")
	h.must(os.Truncate(layer+"/endless", 1<<40))
	_, root := h.container(layer)
	unlock, err := h.cache.lock(t.Context(), root.key())
	h.must(err)
	for _, stage := range []string{"waiting", "building"} {
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
		if _, err := h.cache.Disks(ctx, root, 1, h.newDir()); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s ended with %v", stage, err)
		}
		cancel()
		unlock()
	}
	if left := h.cached("*/*"); len(left) > 0 {
		t.Errorf("%v are left", left)
	}
}

func TestAReusedPathIsAnotherLayer(t *testing.T) {
	h := newHost(t)
	layer := h.layer("a=old")
	h.diskOf(layer)
	h.must(os.RemoveAll(layer))
	h.sameTrees(h.loopMount(h.diskOf(h.fill(layer, "a=new"))), layer)
	if all := h.cached("*"); len(all) != 2 {
		t.Errorf("the cache has %v, not one entry and its lock", all)
	}
}

func TestTheLeastRecentlyUsedDiskIsEvicted(t *testing.T) {
	h := newHost(t)
	h.cache.MaxBytes = 5 << 19
	content := "a=" + strings.Repeat("x", 1<<20)
	first, second := h.layer(content), h.layer(content)
	kept, evicted := h.diskOf(first), h.diskOf(second)
	h.diskOf(first)
	h.diskOf(h.layer(content))
	left := h.cached("*/" + imageFile)
	if len(left) != 2 || !slices.ContainsFunc(left, func(path string) bool { return h.sameFile(path, kept) }) {
		t.Errorf("the cache has %v", left)
	}
	h.sameTrees(h.loopMount(evicted), second)
}

func TestWhatKilledBuildsLeftIsCollected(t *testing.T) {
	h := newHost(t)
	_, root := h.container(h.layer("a=1"))
	dead, busy := strings.Repeat("0", 32), strings.Repeat("1", 32)
	h.fill(h.cache.Dir, root.key()+"/partial=x", dead+"/partial=x", dead+".lock=", busy+"/partial=x", "stranger/file=x")
	unlock, err := h.cache.lock(t.Context(), busy)
	h.must(err)
	defer unlock()
	h.disks(root, 1)
	if left := h.cached("*/partial"); len(left) != 1 || !strings.Contains(left[0], busy) || len(h.cached(dead+"*")) > 0 || len(h.cached("stranger/*")) == 0 {
		t.Errorf("the cache has %v", h.cached("*/*"))
	}
}

func TestAFullDiskLeavesNothing(t *testing.T) {
	h := newHost(t)
	h.must(unix.Mount("tmpfs", h.fill(h.cache.Dir), "tmpfs", 0, "size=512k"))
	layer := h.layer("a=" + strings.Repeat("x", 1<<20))
	_, root := h.container(layer)
	dir := h.fill("cache/container")
	if _, err := h.cache.Disks(t.Context(), root, 1, dir); !errors.Is(err, unix.ENOSPC) || len(h.cached("*/*")) > 0 {
		t.Fatalf("the error is %v, and %v are left", err, h.cached("*/*"))
	}
	h.must(unix.Mount("", h.cache.Dir, "", unix.MS_REMOUNT, "size=4m"))
	disks, err := h.cache.Disks(t.Context(), root, 1, dir)
	h.must(err)
	h.sameTrees(h.loopMount(disks[0]), layer)
}
