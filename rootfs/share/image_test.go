package share_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
	"github.com/agentvm/agentvm/rootfs/share"
)

// unpack makes the two layers of an image. Each is a filesystem of its own, so that the overlay's inode numbers are at their
// least reliable.
const unpack = `mkdir top base merged; mount -t tmpfs tmpfs top; mount -t tmpfs tmpfs base
	mkdir -p base/bin base/etc base/deep/er top/etc top/sbin
	echo program >base/bin/one; ln base/bin/one base/bin/two; ln base/bin/one base/deep/er/three
	echo old >base/etc/config; echo new >top/etc/config; seq 99999 >base/large; mkfifo top/fifo; ln -s bin/one top/link
	touch base/removed; mknod top/removed c 0 0`

// addImage unpacks an image in a new directory, and shares a mount of it that has no path.
func (r *rig) addImage(name string) {
	dir := r.host + "/" + name
	r.check(os.Mkdir(dir, 0o755))
	r.sh(dir, unpack+"; mount -t overlay overlay -o lowerdir=top:base,xino=off merged")
	fd, err := unix.OpenTree(unix.AT_FDCWD, dir+"/merged", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	r.sh(dir, "umount -l merged top base")
	r.check(err)
	tree := os.NewFile(uintptr(fd), "image")
	r.check(errors.Join(r.Add(share.Share{Export: share.Export{Name: name}, Target: "/", Image: true, Tree: tree}), tree.Close()))
	r.check(r.Settle())
}

func (r *rig) noNotices() {
	r.Helper()
	r.check(unix.Statfs(r.guest, new(unix.Statfs_t)))
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.notices) > 0 {
		r.Errorf("the guest was sent %d notices", len(r.notices))
	}
}

func TestImageIsTheLowerLayerOfAnOverlayAcrossServers(t *testing.T) {
	r := newRigOn(t, share.Images)
	r.addImage("a")
	r.sh(r.host, "mkdir disk root; mount -t tmpfs tmpfs disk; mkdir disk/upper disk/work")
	defer r.sh(r.host, "umount -l disk")
	r.sh(r.host, "mount -t overlay overlay -o xino=on,lowerdir="+r.guest+"/a,upperdir=disk/upper,workdir=disk/work root")
	defer r.sh(r.host, "umount -l root")
	root := r.host + "/root"
	r.sh(root, `grep new etc/config; test ! -e removed; test -p fifo; test link -ef bin/two; echo more >>etc/config
		stat -c %i bin/one etc sbin >../numbers`)
	large, err := unix.Open(root+"/large", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	r.check(err)
	defer func() { r.check(unix.Close(large)) }()
	r.noNotices()

	state, err := os.Create(r.host + "/state")
	r.check(errors.Join(err, r.SaveImages(state)))
	r.Close()
	r.start()
	r.addImage("b")
	if err := r.Load(state); err == nil {
		t.Error("the images' state was loaded as that of the other shares")
	}
	r.check(errors.Join(r.LoadImages(state), state.Close()))
	r.attach()

	data := make([]byte, 6)
	if _, err := unix.Pread(large, data, 8); string(data) != "5\n6\n7\n" {
		t.Errorf("the open file has %q: %v", data, err)
	}
	r.sh(root, `grep more etc/config; test deep/er/three -ef bin/one; stat -c %i bin/one etc sbin | cmp - ../numbers
		echo changed >>large; test $(find . | wc -l) = 13; test $(find . -printf '%i\n' | sort -u | wc -l) = 11`)
	r.noNotices()
}

func TestImagesAndOtherSharesAreSeparateFilesystems(t *testing.T) {
	r := newRigOn(t, share.Images)
	r.sh(r.host, "mkdir w; echo plain >w/file")
	r.add("live", "w", share.Share{Target: "/w"})
	image := r.add("image", "w", share.Share{Target: "/", Image: true})
	r.check(r.Settle())
	r.sh(r.guest, "test ! -e live; grep plain image/file; flock image/file true")
	if out, err := r.try(image, "touch new"); err == nil || !strings.Contains(out, "Read-only") {
		t.Errorf("a new file in an image: %v\n%s", err, out)
	}

	r.attach()
	r.sh(image, "test ! -e absent")
	r.check(r.Remove("image"))
	r.catchUp()
	r.sh(r.guest, "test ! -e image")
}

func TestOnlyAnImageMayLackASource(t *testing.T) {
	r := newRig(t)
	fd, err := unix.OpenTree(unix.AT_FDCWD, r.host, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	r.check(err)
	s := share.Share{Export: share.Export{Name: "w"}, Target: "/w", Tree: os.NewFile(uintptr(fd), "tree")}
	if err := r.Add(s); err == nil {
		t.Error("the rules cannot know where the share is, but it was added")
	}
	s.Source = r.host
	r.check(errors.Join(r.Add(s), s.Tree.Close(), r.Settle()))
	r.sh(r.guest, "touch w/new")
	r.sh(r.host, "test -e new")
}

// connect attaches a channel, and returns the guest's end of its stream.
func (r *rig) connect(ch share.Channel) *stream.Stream {
	guest := stream.New()
	guest.Attach(r.attachChannel(ch))
	return guest
}

func TestRequestsOfBothFilesystemsAreCountedTogether(t *testing.T) {
	r := newRigOn(t, share.Images)
	r.connect(share.Layers)
	r.connect(share.Layers)
	files := r.connect(share.Files)
	_, err := files.Write(fuselink.NewRequest(fuselink.Init, 1, 0, append([]byte{7, 0, 0, 0, 41}, make([]byte, 59)...)))
	r.check(err)
	_, err = fuselink.ReadMessage(files, make([]byte, fuselink.MaxMessage), fuselink.ReplyHeader)
	r.check(err)
	r.catchUp()
	r.sh(fmt.Sprintf("/proc/%d/fd", r.PID()), fmt.Sprintf(
		"od -An -tu8 -j%d -N8 $(find . -lname '*%s*') | grep -w 2", 8*fuselink.Init, tally.FileName))
}
