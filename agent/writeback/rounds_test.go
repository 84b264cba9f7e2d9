package writeback

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

// sentFor returns what the guest sends for the changes that do makes.
func (r *rig) sentFor(do func()) traffic {
	r.Helper()
	r.barrier()
	r.takeTraffic()
	r.betweenRounds(do)
	r.barrier()
	sent, received := r.takeTraffic()
	r.equal("the changes that the host has sent back", received.paths(changes...), "[]")
	return sent
}

func (r *rig) sentForScript(script string) traffic {
	r.Helper()
	return r.sentFor(func() { r.sh(r.guest.view, script) })
}

func (r *rig) writer(path string) *writer {
	r.Helper()
	w, err := r.openWriter(path, 0)
	r.check(err)
	r.Cleanup(func() { _ = w.close() })
	return w
}

func (r *rig) onHost(path string) string {
	content, err := os.ReadFile(r.host.view + "/" + path)
	if os.IsNotExist(err) {
		return "missing"
	}
	r.check(err)
	return string(content)
}

func TestFileThatComesAndGoesBetweenRoundsIsNeverSent(t *testing.T) {
	r := started(t)
	sent := r.sentForScript("mkdir build; seq 99999 >build/object; seq 9 >temp; mv temp result; rm -r build")
	r.equal("what is made", sent.paths(treesync.File, treesync.Dir), "[result]")
}

func TestWhatIsRenamedIsNotSentAgain(t *testing.T) {
	r := started(t)
	r.run("mkdir -p made/sub; seq 999 >made/sub/file; head -c 2M /dev/urandom >large")
	r.sh(r.host.view, "mkdir -p copied/sub; seq 999 >copied/sub/file; touch copied/sub/removed")
	sent := r.sentForScript("mv made e/made; mv large d/large; rm copied/sub/removed; mv copied e/copied")
	r.equal("the directories that move", sent.paths(treesync.Rename), "[e/copied e/made]")
	r.equal("the bytes that are sent", sent.content(), 0)
	r.equal("the bytes for new attributes", r.sentForScript("chmod -R 700 e; chown 9 d/large").content(), 0)
}

func TestOnlyTheChangedPartsOfALargeFileAreSent(t *testing.T) {
	r := started(t)
	const size = 12 << 20
	w := r.writer("large")
	r.betweenRounds(func() { r.check(w.writeAt(bytes.Repeat([]byte("a"), size), 0), r.link("large", "second")) })
	for _, length := range []int{100, 5 << 20} { // The host writes the first into the file, and the second into a copy.
		sent := r.sentFor(func() {
			r.check(w.writeAt(bytes.Repeat([]byte("b"), length), 4096), w.punch(size-64<<10, 8192), w.writeAt([]byte("end"), w.size()))
		})
		r.equal("the bytes that are sent", sent.content(), length+3)
	}
	r.kernel.evict()
	sent := r.sentFor(func() { r.check(w.writeAt([]byte("c"), 0)) })
	r.equal("whether a file is sent whole once its record is lost", sent.content() > size-64<<10, true)
}

func TestAttributesThatAreSetThroughARemovedNameReachTheOtherNames(t *testing.T) {
	r := started(t)
	r.sentForScript("echo >one; ln one two; ln one three")
	r.sentForScript("chown 5 one; rm one")
	r.sentForScript("chown 6 three; rm three")
}

func TestWriteThroughAShortLivedLinkIsSent(t *testing.T) {
	r := newRig(t, true, "")
	r.start(share.Basis{}, true)
	r.sentForScript("echo old >file")
	r.sentForScript("ln file link; chmod 644 file; echo new >>link; rm link") // The guest's kernel reports a link like this chmod.

	r.sentForScript("echo old >other")
	var w *writer
	r.sentFor(func() {
		r.check(r.link("other", "link"))
		w = r.writer("link")
		r.check(os.Remove(r.guest.view + "/link"))
	})
	r.sentForScript("touch unrelated")
	r.sentFor(func() { r.check(w.writeAt([]byte("new"), 4)) })
}

func TestHolesAreNotFilled(t *testing.T) {
	r := started(t)
	r.equal("the bytes that are sent", r.sentForScript("truncate -s 8M sparse; echo end >>sparse").content(), 4)
	r.equal("the KiB on the host", r.sh(r.host.upper, "du -k sparse | cut -f1"), os.Getpagesize()>>10)
}

func TestOpenFileWaitsForItsCloseOrForAnExit(t *testing.T) {
	r := started(t)
	w, err := r.openWriter("log", 0)
	r.check(err, w.writeAt([]byte("one"), 0), r.set.Sync(Closed, false))
	r.equal("the file while it is open", r.onHost("log"), "missing")
	r.equal("the bytes that the host has yet to take", r.backlog(), 3)
	r.check(r.set.Sync(All, false))
	r.equal("the file after an exit", r.onHost("log"), "one")

	r.check(w.writeAt([]byte("two"), 3), r.set.Sync(Closed, false))
	r.equal("the file while it is still open", r.onHost("log"), "one")
	r.check(w.close(), r.set.Sync(Closed, false))
	r.equal("the file once it is closed", r.onHost("log"), "onetwo")
}

// backlog tries again if the background has the lock.
func (r *rig) backlog() (bytes int64) {
	r.eventually("the backlog is known", func() bool { bytes = r.set.Backlog(); return bytes > 0 })
	return bytes
}

func TestChangesArriveWithoutABarrier(t *testing.T) {
	r := started(t)
	r.run("echo from the guest >out")
	r.equal("whether output may be delivered", r.set.Settled() && r.onHost("out") == "missing", false)
	r.sh(r.host.view, "echo from the host >in")
	r.eventually("both files have arrived", func() bool {
		_, err := os.Stat(r.guest.view + "/in")
		return err == nil && r.onHost("out") == "from the guest\n"
	})
	r.eventually("output may be delivered", r.set.Settled)
}

func TestRotatedLogIsNotTakenForAChangeOfTheHosts(t *testing.T) {
	r := newRig(t, false, "")
	r.sh(r.host.view, "head -c 2M /dev/urandom >log")
	r.start(share.Basis{}, true)
	for _, script := range []string{"touch log; ln log log.1", "rm log; echo new >log", "chmod 600 log.1"} {
		r.sentForScript(script)
	}
}

func TestHostsChangeWinsAConflict(t *testing.T) {
	for name, c := range map[string]struct{ guest, host, check string }{
		"both write a file":     {"echo guest >c", "rm c; echo host >c", "grep host c"},
		"the guest removes it":  {"rm c", "rm c; echo host >c", "grep host c"},
		"both make a directory": {"mkdir n; touch n/guest", "mkdir n; touch n/host", "ls n/guest n/host"},
		"a removed directory":   {"rm -r d", "touch d/host", "ls d/host d/a/c"},
		"a replaced directory":  {"touch d/a/guest", "rm -r d; echo host >d", "grep host d"},
		"a renamed directory":   {"mv own moved; echo guest >own", "touch own/host; chown 3 own", "ls moved/host; grep guest own"},
	} {
		t.Run(name, func(t *testing.T) {
			r := started(t)
			r.sentForScript("mkdir own")
			r.betweenRounds(func() {
				r.sh(r.guest.view, c.guest)
				r.sh(r.host.view, c.host)
			})
			r.barrier()
			r.sh(r.guest.view, c.check)
		})
	}
}

func TestFullHostDiskFailsEachBarrierUntilThereIsRoom(t *testing.T) {
	r := started(t)
	resize := func(size string) { r.check(unix.Mount("", r.dir+"/host", "", unix.MS_REMOUNT, "size="+size)) }
	r.sentForScript("echo old >replaced")
	resize("1m")
	r.run("head -c 2M /dev/urandom >new; cp new replaced; rm c")
	for range 2 {
		if err := r.set.Sync(All, true); err == nil || !strings.Contains(err.Error(), "no space left on device") {
			t.Fatalf("got %v", err)
		}
		r.equal("whether the server knows", strings.Contains(server().Status().Failure, "no space left on device"), true)
		r.equal("the files that did not fit", r.onHost("new")+" "+r.onHost("replaced"), "missing old\n")
	}
	r.sh(r.host.view, "echo host >copied")
	r.run("mkdir later")
	resize("16m")
	r.barrier()
	r.equal("the server's failure", server().Status().Failure, "")
	r.sh(r.guest.view, "grep host copied; cmp new replaced; test -d later; test ! -e c")
}

func TestOldContentGetsNoNewTimeOnAFullDisk(t *testing.T) {
	r := started(t)
	resize := func(size string) { r.check(unix.Mount("", r.dir+"/host", "", unix.MS_REMOUNT, "size="+size)) }
	r.sentForScript("head -c 2M /dev/urandom >one; ln one two")
	resize("3m")
	r.kernel.evict()
	r.run("head -c 2M /dev/urandom >one")
	r.equal("whether the barrier fails", r.set.Sync(All, true) != nil, true)
	resize("16m")
	r.barrier()
}

func TestHostKeepsAChangeThatTheGuestHasNoRoomFor(t *testing.T) {
	r := started(t)
	resize := func(size string) { r.check(unix.Mount("", r.dir+"/disk", "", unix.MS_REMOUNT, "size="+size)) }
	resize("1m")
	r.sh(r.host.view, "head -c 2M /dev/urandom >copied")
	r.equal("the failure", r.set.Sync(All, true), "the guest cannot write /copied: no space left on device\nshort write")
	resize("16m")
	r.barrier()
	r.sh(r.guest.view, "test -s copied")
}
