package fileserver

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/share"
)

func (g *guest) lock(id uint64, flags, kind uint32, first, last uint64) fuse.Status {
	return g.fs.SetLk(nil, &fuse.LkIn{InHeader: at(id), LkFlags: flags, Lk: fuse.FileLock{Typ: kind, Start: first, End: last}})
}

// locksSeen returns a letter for each of a file's first bytes, naming the lock that a host program finds there.
func (g *guest) locksSeen(name string, size int) string {
	file, err := os.Open(g.dir + "/" + name)
	g.check(err)
	defer file.Close() //nolint:errcheck // It is only read.
	var seen []byte
	for i := range uint64(size) {
		found, _, err := lockFile{fd: int(file.Fd())}.conflict(rangeLock{i, i, unix.F_WRLCK})
		g.check(err)
		seen = append(seen, "rw-"[found.kind])
	}
	return string(seen)
}

func TestHostHasTheGuestsByteLocks(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "")
	file, random := g.lookup(g.root, "file").NodeId, rand.New(rand.NewPCG(1, 0))
	model, mapped := bytes.Repeat([]byte("-"), 12), false
	for step := range 2000 {
		kind, first := random.Uint32N(3), random.IntN(len(model))
		last := first + random.IntN(len(model)-first)
		if random.IntN(20) == 0 {
			mapped = !mapped
			g.want("the mapping", g.lock(file, fuselink.LockMapping, map[bool]uint32{true: unix.F_WRLCK, false: unix.F_UNLCK}[mapped], 0, lastByte), 0)
		} else {
			g.want("the lock", g.lock(file, 0, kind, uint64(first), uint64(last)), 0)
			copy(model[first:last+1], bytes.Repeat([]byte{"rw-"[kind]}, len(model)))
		}
		want := map[bool]string{true: strings.Repeat("w", len(model)), false: string(model)}[mapped]
		if got := g.locksSeen("file", len(model)); got != want {
			t.Fatalf("after step %d the host sees %s, want %s", step, got, want)
		}
		runs := len(bytes.ReplaceAll(slices.Compact(slices.Clone(model)), []byte("-"), nil))
		if g.fs.rangeLocks != runs {
			t.Fatalf("after step %d the server counts %d locks in %s", step, g.fs.rangeLocks, model)
		}
	}
	g.fs.Forget(file, 1)
	if got := g.locksSeen("file", 3); got != "---" || g.fs.rangeLocks != 0 || g.fs.lockFiles != 0 {
		t.Errorf("a forgotten file has the locks %s, and the server counts %d in %d files", got, g.fs.rangeLocks, g.fs.lockFiles)
	}
}

func TestLocksAreBounded(t *testing.T) {
	g := newGuest(t, roomy)
	for i := range roomy.maxLockFiles() + 1 {
		g.put(fmt.Sprint(i), "")
		want := map[bool]unix.Errno{true: unix.ENOLCK}[i == roomy.maxLockFiles()]
		g.want("a lock on one more file", g.lock(g.lookup(g.root, fmt.Sprint(i)).NodeId, 0, unix.F_RDLCK, 0, 2), want)
	}
	file := g.lookup(g.root, "0").NodeId
	g.fs.rangeLocks += maxRangeLocks
	g.want("one more range", g.lock(file, 0, unix.F_RDLCK, 9, 9), unix.ENOLCK)
	g.want("splitting a range", g.lock(file, 0, unix.F_UNLCK, 1, 1), unix.ENOLCK)
	g.want("releasing a range", g.lock(file, 0, unix.F_UNLCK, 0, lastByte), 0)
}

func TestProtectedOrHiddenFileTakesNoLockThatWouldOpenIt(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("fixed", "")
	g.put("secret", "")
	fixed, secret := g.lookup(g.root, "fixed").NodeId, g.lookup(g.root, "secret").NodeId
	g.check(g.fs.configure(nil, share.Rules{Protect: []string{"/w/fixed"}, Hide: []string{"/w/secret"}}))
	g.want("a read lock", g.lock(fixed, 0, unix.F_RDLCK, 0, 0), 0)
	g.want("a write lock", g.lock(fixed, 0, unix.F_WRLCK, 0, 0), unix.EPERM)
	g.want("a mapping", g.lock(fixed, fuselink.LockMapping, unix.F_WRLCK, 0, lastByte), unix.EPERM)
	g.want("a lock on the hidden file", g.lock(secret, fuse.LK_FLOCK, unix.F_RDLCK, 0, lastByte), unix.EPERM)
}

func TestSQLitesMemoryBelongsToOneKernel(t *testing.T) {
	base := t.TempDir()
	a, b, reader := newGuestIn(t, base, roomy), newGuestIn(t, base, roomy), newGuestIn(t, base, roomy)
	a.put("db-shm", "")
	reader.protect("/w/db-shm")
	join := func(g *guest, kind uint32) fuse.Status {
		return g.lock(g.lookup(g.root, "db-shm").NodeId, 0, kind, 128, 128)
	}
	a.want("the first", join(a, unix.F_RDLCK), 0)
	a.want("the second", join(b, unix.F_RDLCK), unix.EAGAIN)
	a.want("one that can only read", join(reader, unix.F_RDLCK), unix.EAGAIN)
	a.want("the first one's end", join(a, unix.F_UNLCK), 0)
	a.want("the reader alone", join(reader, unix.F_RDLCK), 0)
	a.want("a writer beside the reader", join(b, unix.F_RDLCK), unix.EAGAIN)
	a.want("the reader's write lock", join(reader, unix.F_WRLCK), unix.EROFS)
}

func TestMergeStoresOnlyWhatChanged(t *testing.T) {
	g := newGuest(t, roomy)
	const size = fuselink.PageSize
	page := func(start string) []byte { return []byte(start + strings.Repeat(".", size-len(start))) }
	g.put("file", string(page("first"))+string(page("-host"))+"end")
	g.check(os.Chmod(g.dir+"/file", 0o755))
	file := g.lookup(g.root, "file").NodeId
	_, status := g.fs.merge(file, slices.Concat(fuselink.AppendNumbers(nil, size, 0b10), page(""), page("g......g"), page("ENDING"), page("ENDING")))
	g.want("the merge", status, 0)
	got, err := os.ReadFile(g.dir + "/file")
	if g.check(err); string(got) != string(page("first"))+string(page("ghost..g"))+"END" {
		t.Errorf("the file has %d bytes: %s", len(got), bytes.ReplaceAll(got, []byte("..."), nil))
	}
	_, status = g.fs.merge(file, slices.Concat(fuselink.AppendNumbers(nil, 1<<63, 0), page(""), page("x")))
	g.want("a merge beyond any file", status, unix.EINVAL)
}

func TestHeldFileOutlivesItsNameAndTheCache(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "old")
	file := g.lookup(g.root, "file").NodeId
	_, status := g.fs.holdOpen(file, nil)
	g.want("the hold", status, 0)
	for i := range 2 * roomy.descriptors {
		g.put(fmt.Sprint(i), "other")
		other := g.lookup(g.root, fmt.Sprint(i)).NodeId
		g.fs.holdOpen(other, nil)
		g.read(other)
	}
	if held := g.fs.open + g.fs.cached.Len(); held > roomy.descriptors {
		t.Errorf("the server has %d descriptors", held)
	}
	g.check(os.Rename(g.dir+"/0", g.dir+"/file"))
	g.notices()
	if got, status := g.read(file); got != "old" {
		t.Errorf("the open file has %q, %v", got, status)
	}
	g.fs.countHolds(0, fuselink.AppendNumbers(nil, 1<<64-1, file))
	if g.fs.byID[file].fdReason != inCache {
		t.Error("the closed file is still held")
	}
}

// On Linux before 6.13, two writes within one tick leave a file with the same times.
func TestChangeAfterTheGuestsOwnIsNewsEvenWithTheSameStamp(t *testing.T) {
	g := newGuest(t, roomy)
	g.put("file", "old")
	file := g.lookup(g.root, "file").NodeId
	g.want("the write", g.write(file, "one"), 0)
	if _, nodes := g.notices(); nodes[file] {
		t.Error("the guest's own write is news")
	}
	g.put("file", "two")
	st, err := statAt(unix.AT_FDCWD, g.dir+"/file")
	g.check(err)
	g.fs.byID[file].guestStamp = stampOf(st)
	if _, nodes := g.notices(); !nodes[file] {
		t.Error("the host's write is no news")
	}
}

func TestWatcherHearsNothingOfHiddenNames(t *testing.T) {
	g := newGuest(t, roomy)
	g.check(g.fs.configure(nil, share.Rules{Hide: []string{"**/.env*"}}))
	_, status := g.fs.forwardEvents(g.root, nil)
	g.want("the watch", status, 0)
	g.put(".env.local", "secret")
	g.put("visible", "text")
	if news := g.news(); !bytes.Contains(news, []byte("visible")) || bytes.Contains(news, []byte(".env")) {
		t.Errorf("the guest is sent %q", news)
	}
}
