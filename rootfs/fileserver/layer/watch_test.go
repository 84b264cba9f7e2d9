package layer

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

// pulled lists the names that the host sends for a pull.
func (r *rig) pulled(layer string) []string {
	r.Helper()
	sent, failure := r.exchange(layer)
	r.equal("the failure", failure, "")
	slices.Sort(sent)
	return sent
}

// awaitTick makes the times of later changes differ from those of earlier ones, by more than the watcher allows for.
func awaitTick() { time.Sleep(3 * clockTick) }

func (r *rig) copyIn(path string) {
	r.Helper()
	r.check(os.RemoveAll(r.dir + "/" + path))
	r.write(path, "copied in")
}

func TestHostsChangesAreSentOnceAndTheGuestsAreNotSentBack(t *testing.T) {
	for _, hasWatches := range []bool{true, false} {
		r := newRig(t)
		if !hasWatches {
			r.locked(r.watcher.loseInotify)
		}
		r.add(share.Layer{Name: "root"})
		r.exchange("root", mkdir("made"), mkdir("made/sub"), file("made/sub/file", "the guest's"), file("dir/new", "the guest's"))
		r.equal("whether the guest's changes are pending", r.Status().Pending, false)

		awaitTick()
		r.copyIn("root/made/sub/file")
		r.copyIn("root/dir/file")
		r.copyIn("root/new/deep/file")
		r.equal("whether the host's changes are pending", r.Status().Pending, true)
		r.equal(fmt.Sprint("what is sent, with watches ", hasWatches), r.pulled("root"),
			"[dir/file made/sub/file new new/deep new/deep/file]")
		r.equal("what is sent next", r.pulled("root"), "[]")

		awaitTick()
		r.copyIn("root/new/deep/later")
		r.equal("what is sent from a new directory", r.pulled("root"), "[new/deep/later]")
	}
}

func TestChangesAreFoundAfterTheKernelsQueueHasOverflowed(t *testing.T) {
	r := newRig(t)
	text, err := os.ReadFile("/proc/sys/fs/inotify/max_queued_events")
	r.check(err)
	queue, err := strconv.Atoi(strings.TrimSpace(string(text)))
	r.check(err)
	r.write("volume/a", "")
	r.write("volume/b", "")
	awaitTick()
	r.add(share.Layer{Name: "volume"})
	r.Status()
	r.locked(func() {
		for i := range queue + 1 { // The kernel merges only an event that repeats the last.
			r.check(unix.Chmod(r.dir+"/volume/"+"ab"[i%2:][:1], 0o600))
		}
		r.copyIn("volume/dir/file")
		r.copyIn("volume/new/deep/file")
	})
	r.equal("what is sent", r.pulled("volume"), "[a b dir/file new new/deep new/deep/file]")
}

func TestChangeToAMountPointIsNotSent(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "volume", MountPoints: []string{"dir/file"}})
	r.copyIn("volume/dir/file")
	r.copyIn("volume/dir/other")
	r.equal("what is sent", r.pulled("volume"), "[dir/other]")
}

func TestRenameMovesOnlyADirectory(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "volume"})
	_, failure := r.exchange("volume", message{Op: treesync.Rename, Path: "dir", Target: "file"})
	r.equal("the failure", failure, "write /dir: not a directory (in a volume)")
	_, err := os.Stat(r.dir + "/volume/dir/file")
	r.check(err)
}

func TestMaskedFilesAreNeitherSentNorChanged(t *testing.T) {
	r := newRig(t)
	r.write("volume/dir/masked/file", secret)
	r.add(share.Layer{Name: "volume", Masked: []string{"dir/masked"}})
	before := r.describe("volume/dir/masked")
	sent, _ := r.exchange("volume", message{Op: treesync.List, Attr: attr(unix.S_IFDIR)}, message{Op: treesync.EndList})
	r.equal("whether the masked path's neighbour is sent", slices.Contains(sent, "dir/file"), true)
	r.equal("whether the masked path is sent", strings.Contains(fmt.Sprint(sent), "masked"), false)
	for _, m := range []message{
		{Op: treesync.Link, Path: "new", Target: "dir/masked/file"}, {Op: treesync.Rename, Path: "new", Target: "dir"},
		{Op: treesync.Remove, Path: "dir/masked"}, file("dir/masked/file", "the guest's"),
	} {
		r.exchange("volume", m)
		r.equal("the masked files", r.describe("volume/dir/masked"), before)
	}
}

func TestRemovalOfManyDirectoriesIsNotTakenForTheHostsChange(t *testing.T) {
	r := newRig(t)
	for i := range 17_000 { // The kernel queues 16,384 events by default.
		r.check(os.MkdirAll(fmt.Sprint(r.dir, "/volume/many/", i), 0o755))
	}
	r.add(share.Layer{Name: "volume"})
	sent, failure := r.exchange("volume", file("log", "the guest's"), message{Op: treesync.Remove, Path: "many"})
	r.equal("what is sent back, and the failure", fmt.Sprint(sent, failure), "[]")
}
