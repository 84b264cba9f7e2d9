package share_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// catchUp gives the kernel the notices that come before a reply.
func (r *rig) catchUp() {
	r.check(unix.Statfs(r.guest, new(unix.Statfs_t)))
	r.mu.Lock()
	notices := r.notices
	r.notices = nil
	r.mu.Unlock()
	for _, notice := range notices {
		_, _ = unix.Write(r.device, notice) // It refuses one about something that it has not cached.
	}
}

// open keeps the file out of Go's poller, which would ask the server while this process cannot relay.
func (r *rig) open(name string) int {
	fd, err := unix.Open(name, unix.O_RDWR|unix.O_CLOEXEC, 0)
	r.check(err)
	r.Cleanup(func() { _ = unix.Close(fd) })
	return fd
}

func TestMountGoesOnWithANewServer(t *testing.T) {
	r := newRig(t)
	r.sh(r.host, `mkdir -p lower/mnt upper work old new w full; echo one >lower/changed; echo kept >lower/kept; echo >w/file
		mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work old; mount -t tmpfs -o size=4k tmpfs full`)
	defer r.sh(r.host, "umount -l full; umount -l old || umount -l new")
	asRoot := share.Share{Export: share.Export{Root: true}, Target: "/"}
	root, w := r.add("a-0", "old", asRoot), r.add("a-1", "w", share.Share{Target: "/w"})
	r.check(r.Settle())
	r.sh(root, "cat changed kept; test ! -e added; seq 9999 >temp; mount -t tmpfs tmpfs mnt; touch mnt/above; stat -c %i kept >number")
	temp, bound := r.open(root+"/temp"), r.open(w+"/file")
	r.sh(root, "rm temp")

	full, err := os.Create(r.host + "/full/state")
	r.check(err)
	if err := r.Save(full); err == nil || !strings.Contains(err.Error(), "no space") {
		t.Errorf("a save to a full disk: %v", err)
	}
	state, err := os.Create(r.host + "/state")
	r.check(errors.Join(err, r.Save(state)))
	r.sh(root, "ls")
	r.check(r.Save(state))
	r.Close()

	r.sh(r.host, `umount old; cp -a lower lower2; cp -a upper upper2; echo second >lower2/changed; touch lower2/added
		mount -t overlay overlay -o lowerdir=lower2,upperdir=upper2,workdir=work new`)
	r.start()
	r.add("b-0", "new", asRoot)
	r.add("b-1", "w", share.Share{Target: "/w", ReadOnly: true})
	r.check(r.Settle())
	if r.Load(full) == nil {
		t.Error("half a state was loaded")
	}
	r.check(errors.Join(r.Load(state), state.Close(), full.Close()))
	r.attach()
	r.catchUp()

	r.sh(root, `grep second changed; test -e added; test -e mnt/above; test $(stat -c %i kept) = $(cat number); echo more >>kept`)
	data := make([]byte, 4)
	if _, err := unix.Pread(temp, data, 0); string(data) != "1\n2\n" {
		t.Errorf("the deleted file has %q: %v", data, err)
	}
	if _, err := unix.Write(bound, data); err != unix.EROFS {
		t.Errorf("a write to what is now read-only: %v", err)
	}
	if program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", r.PID())); program != r.binary {
		t.Errorf("its PID is that of %q", program)
	}
}

func TestChangesWhileTheGuestIsAwayReachItLater(t *testing.T) {
	r := newRig(t)
	r.sh(r.host, "mkdir w other; mount -t tmpfs tmpfs w; echo one >w/file")
	defer r.sh(r.host, "umount -l w")
	w := r.add("w", "w", share.Share{Target: "/w"})
	r.check(r.Settle())
	r.sh(w, "cat file; test ! -e added")
	r.check(r.attach().Close())

	// This is more than the stream and inotify's queue can hold.
	r.sh(r.host+"/w", "seq -f %0200g 25000 | xargs touch; echo second >file; touch added")
	r.add("other", "other", share.Share{Target: "/other"})
	r.check(errors.Join(r.Enforce(share.Rules{Protect: []string{"/w/file"}}), r.Remove("other"), r.Settle()))

	r.attach()
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		r.catchUp()
		if out, err := r.try(w, "grep second file; test -e added"); err == nil {
			return
		} else if time.Now().After(deadline) {
			t.Fatalf("the guest's cache is still out of date: %v\n%s", err, out)
		}
	}
}
