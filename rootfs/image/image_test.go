package image

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const (
	netRaw = "\x01\x00\x00\x02\x00\x20\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	acl    = "\x02\x00\x00\x00\x01\x00\x06\x00\xff\xff\xff\xff\x02\x00\x04\x00\xe8\x03\x00\x00\x04\x00\x04\x00\xff\xff\xff\xff" +
		"\x10\x00\x04\x00\xff\xff\xff\xff\x20\x00\x04\x00\xff\xff\xff\xff"
)

func TestTheDiskHoldsWhatTheOverlayShows(t *testing.T) {
	h := newHost(t)
	bottom := h.layer("gone=1", "hidden/old=1", "both/low=1", "was-dir/x=1", "was-file=1", "stray/whiteout!", "empty=", "none/",
		"a=linked", "ping=1", " sorts before dot=1", "\xff\n=1", "out->/etc", "far->"+strings.Repeat("x", 4095), strings.Repeat("n", 255)+"=1")
	for _, size := range []int{1, 4095, 4096, 4097, 256 << 10, 1<<20 + 1} {
		content := make([]byte, size)
		_, _ = rand.Read(content)
		h.fill(bottom, fmt.Sprintf("size/%d=%s", size, content))
	}
	for i := range 3000 {
		h.fill(bottom, fmt.Sprintf("big/%d%s=", i, strings.Repeat("x", i%250)))
	}
	for i := range 100 { // These end on each side of what fits after an inode, and of a block.
		h.fill(bottom, fmt.Sprintf("edge/link%d->%s", i, strings.Repeat("x", 3990+i)), fmt.Sprintf("edge/%d/z%s=", i, strings.Repeat("x", 100+i)))
		for j := range 15 {
			h.fill(bottom, fmt.Sprintf("edge/%d/%0247d=", i, j))
		}
	}
	h.must(errors.Join(
		os.Link(bottom+"/a", bottom+"/both/b"),
		unix.Mkfifo(bottom+"/fifo", 0o600),
		unix.Mknod(bottom+"/socket", unix.S_IFSOCK|0o600, 0),
		unix.Mknod(bottom+"/char", unix.S_IFCHR|0o600, int(unix.Mkdev(4000, 70000))),
		unix.Mknod(bottom+"/block", unix.S_IFBLK|0o600, int(unix.Mkdev(4001, 1))),
		os.Lchown(bottom+"/out", 5, 6),
		os.Chown(bottom+"/ping", 1<<31, 70000),
		unix.Chmod(bottom+"/ping", 0o6751),
		unix.Chmod(bottom+"/none", 0o1777),
		unix.UtimesNano(bottom+"/empty", []unix.Timespec{{}, {Sec: -5, Nsec: 123456789}}),
		unix.Setxattr(bottom+"/ping", "security.capability", []byte(netRaw), 0),
		unix.Setxattr(bottom+"/a", "system.posix_acl_access", []byte(acl), 0),
		unix.Setxattr(bottom+"/none", "system.posix_acl_default", []byte(acl), 0),
		unix.Setxattr(bottom+"/none", "trusted.long", bytes.Repeat([]byte("v"), 9001), 0),
		unix.Lsetxattr(bottom+"/out", "trusted.empty", nil, 0),
	))
	if err := unix.Setxattr(bottom+"/a", "user.note", []byte("x"), 0); !errors.Is(err, unix.ENOTSUP) { // tmpfs has them from 6.6.
		h.must(err)
	}
	mountpoint, root := h.container(h.layer("gone!", "hidden/!", "hidden/new=2", "both/high=2", "was-dir=2", "was-file/x=2"), bottom)
	disks := h.disks(root, 4)
	info, err := os.Stat(disks[0])
	h.must(err)
	if len(disks) != 1 || info.Size()%4096 != 0 || info.Mode() != 0o444 {
		t.Errorf("the disks are %v, the first of %d bytes and mode %v", disks, info.Size(), info.Mode())
	}
	flat := h.loopMount(disks[0])
	h.sameTrees(flat, mountpoint)
	for name, want := range map[string]uint64{"a": 2, "edge": 102, "none": 2, "empty": 1} {
		var stat unix.Stat_t
		if h.must(unix.Stat(flat+"/"+name, &stat)); uint64(stat.Nlink) != want { //nolint:unconvert // It is narrower on arm64.
			t.Errorf("%s has %d links, not %d", name, stat.Nlink, want)
		}
	}

	h.must(os.RemoveAll(h.cache.Dir))
	first, _ := os.ReadFile(disks[0])
	if second, _ := os.ReadFile(h.disks(root, 1)[0]); !bytes.Equal(first, second) {
		t.Error("a second build gave other bytes")
	}
}

func TestAnImageCannotInstructTheGuestsOverlay(t *testing.T) {
	h := newHost(t)
	layer := h.layer("dir/!", "dir/file=1")
	h.must(unix.Setxattr(layer+"/dir", "trusted.overlay.overlay.redirect", []byte("/etc"), 0))
	if about := h.describe(h.loopMount(h.diskOf(layer)))["dir"]; about == "" || strings.Contains(about, "overlay") {
		t.Errorf("the directory is %q", about)
	}
}

func TestEndlessNestingIsRefused(t *testing.T) {
	h := newHost(t)
	_, root := h.container(h.layer(strings.Repeat("d/", maxDepth+1)))
	if _, err := h.cache.Disks(t.Context(), root, 1, h.newDir()); err == nil || !strings.Contains(err.Error(), "nested") {
		t.Errorf("the error is %v", err)
	}
}

func TestHundredsOfLayers(t *testing.T) {
	h := newHost(t)
	var lowers []string
	for i := range 300 {
		h.fill(fmt.Sprintf("snapshots/%d/fs", i), fmt.Sprintf("%d=1", i), fmt.Sprint("last=", i))
		lowers = append(lowers, fmt.Sprintf("%d/fs", i))
	}
	t.Chdir(h.dir + "/snapshots")
	mountpoint := h.overlay(h.newDir(), "workdir="+h.newDir(), "upperdir="+h.fill("snapshots/300/fs"), "lowerdir="+strings.Join(lowers, ":"))
	t.Chdir("/")
	root, err := Find(mountpoint, nil, "id")
	h.must(err)
	h.sameTrees(h.guest(h.disks(root, 1)), mountpoint)
}

func TestTheContainersOwnFilesGoOnTop(t *testing.T) {
	h := newHost(t)
	image := h.layer("etc/passwd=1", "etc/hosts=image", "etc/group=1", "dev/old=1", "sys/old=1", "proc/old=1", "redo/old=1")
	initLayer := h.layer(".dockerenv=", "etc/hosts=", "etc/hostname=", "etc/group!", "dev/!", "dev/console=", "dev/pts/", "sys!", "proc/")
	mountpoint := h.overlay(h.fill("rootfs/id"), "workdir="+h.newDir(), "upperdir="+h.fill(h.layer(), "sys/new=2"), "lowerdir="+initLayer+":"+image)
	for _, name := range []string{"etc/passwd", "etc/hostname", "dev/console", "redo"} {
		h.must(os.RemoveAll(mountpoint + "/" + name))
	}
	h.fill(mountpoint, "redo/new=2", "work/copied=2", "work/"+DiskName+"=2", DiskName+"=ext4")
	root, err := Find(mountpoint, nil, "id")
	h.must(err)
	two, one := h.disks(root, 2), h.disks(root, 1)
	if len(two) != 2 || len(one) != 1 || !h.sameFile(two[1], h.diskOf(image)) {
		t.Fatalf("the disks are %v and %v, or the image's is not shared", two, one)
	}
	h.must(os.Remove(mountpoint + "/" + DiskName))
	guest := h.guest(two)
	h.sameTrees(guest, mountpoint)
	h.sameTrees(h.guest(one), mountpoint)
	if entries, _ := os.ReadDir(guest + "/dev"); len(entries) != 1 {
		t.Errorf("/dev lists %v", entries)
	}
}

func TestTheWritableDiskAloneIsNoLayer(t *testing.T) {
	h := newHost(t)
	_, root := h.container(h.layer("a=1"))
	h.fill(root.Upper, DiskName+"=ext4")
	if disks := h.disks(root, 2); len(disks) != 1 {
		t.Errorf("the disks are %v", disks)
	}
}

func TestAnUpperThatPointsIntoTheImageIsRefused(t *testing.T) {
	h := newHost(t)
	_, root := h.container(h.layer("old/a=1"))
	h.must(unix.Setxattr(h.fill(root.Upper, "new/")+"/new", "trusted.overlay.redirect", []byte("old"), 0))
	if _, err := h.cache.Disks(t.Context(), root, 2, h.newDir()); err == nil || !strings.Contains(err.Error(), "new container") {
		t.Errorf("the error is %v", err)
	}
}

func TestEROFSLayersPassThroughIfTheyFit(t *testing.T) {
	h := newHost(t)
	blobs := []string{h.diskOf(h.layer("a=top")), h.diskOf(h.layer("a=bottom", "b=1"))}
	mountpoint, root := h.container(h.loopMount(blobs[0]), h.loopMount(blobs[1]))
	if disks := h.disks(root, 2); !slices.Equal(disks, blobs) {
		t.Errorf("the disks are %v, not %v", disks, blobs)
	}
	flat := h.disks(root, 1)
	h.sameTrees(h.guest(flat), mountpoint)

	second := h.newDir()
	if err := unix.Mount(blobs[1], second, "erofs", unix.MS_RDONLY, ""); errors.Is(err, unix.ENOTBLK) {
		second = h.loopMount(blobs[1])
	} else {
		h.must(err)
		h.unmountLater(second)
	}
	mountpoint, root = h.container(h.loopMount(blobs[0]), second)
	h.fill(mountpoint, "own=1")
	if disks := h.disks(root, 3); !slices.Equal(disks[1:], blobs) {
		t.Errorf("the disks are %v", disks)
	}
	if disks := h.disks(root, 2); len(disks) != 2 || !h.sameFile(disks[1], flat[0]) {
		t.Errorf("other mounts of the same layers got other disks: %v", disks)
	}
}

func TestEROFSLayersThatTheGuestCannotMount(t *testing.T) {
	h := newHost(t)
	good, err := os.ReadFile(h.diskOf(h.layer("a=1")))
	h.must(err)
	for name, changes := range map[string]map[int]byte{
		"plain": nil, "big blocks": {12: 14}, "other devices": {86: 1}, "new features": {80: 0x80}, "zstd": {80: 2, 84: 8},
	} {
		blob := slices.Clone(good)
		for offset, value := range changes {
			blob[superOffset+offset] = value
		}
		if got := guestCanMount(h.layer("blob="+string(blob)) + "/blob"); got != (changes == nil) {
			t.Errorf("%s: mountable is %v", name, got)
		}
	}
}
