package fileserver

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"io"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/test/fixtures"
)

func (g *guest) saveImages() *os.File {
	g.Helper()
	state := g.file(nil)
	g.fs.initRequest = hello
	g.check(g.fs.saveImages(state))
	return state
}

func (g *guest) loadImages(state *os.File) error {
	g.fs.mu.Lock()
	defer g.fs.unlock()
	_, err := g.fs.loadImages(state)
	return err
}

// restoredImage is a new server with a copy of the image, whose inode numbers on the host therefore differ.
func (g *guest) restoredImage() *guest {
	g.Helper()
	next := newImage(g.TB, g.fs.limits)
	g.check(exec.Command("cp", "-aT", g.dir, next.dir).Run())
	g.check(next.loadImages(g.saveImages()))
	return next
}

// identity is what the guest's kernel and its programs remember about a file.
type identity struct{ Node, Generation, Number uint64 }

func (g *guest) identify(name string) identity {
	g.Helper()
	out := g.lookup(g.root, strings.Split(name, "/")...)
	return identity{out.NodeId, out.Generation, out.Ino}
}

func TestImageNodesKeepTheirIdentityInACopy(t *testing.T) {
	g := newImage(t, limits{nodes: 100, descriptors: 3})
	g.put("forgotten/file", "")
	g.putLinked("early", "forgotten/linked", "unseen/early")
	forgotten, early := g.identify("forgotten/file").Number, g.identify("forgotten/linked").Number
	g.forgetAll()
	g.put("a/b/\xff", "deep")
	g.putLinked("first", "a/first", "unseen/first")
	g.putLinked("other", "a/other", "unseen/other")
	deep, first, other, listed := g.identify("a/b/\xff"), g.identify("a/first"), g.identify("a/other"), g.list(g.node("a"))

	// The second restore is of a server that was itself restored, and had not used its nodes.
	for _, next := range []*guest{g.restoredImage(), g.restoredImage().restoredImage()} {
		next.reads(deep.Node, "deep")
		for name, want := range map[string]identity{"a/b/\xff": deep, "unseen/first": first, "unseen/other": other} {
			if got := next.identify(name); got != want {
				t.Errorf("%q was %v, and is %v", name, want, got)
			}
		}
		if got := next.identify("forgotten/file"); got.Number != forgotten || got.Node <= g.fs.lastID {
			t.Errorf("a file that had been forgotten with the number %d is %v", forgotten, got)
		}
		if got := next.list(next.node("unseen"))["early"].Ino; got != early {
			t.Errorf("a hard link that had been forgotten with the number %d has %d", early, got)
		}
		if got := next.list(next.node("a")); !maps.Equal(got, listed) {
			t.Errorf("the listing was %v, and is %v", listed, got)
		}
	}
}

func TestRestoredImageNodeIsFoundOnlyWhenUsed(t *testing.T) {
	g := newImage(t, roomy)
	for _, name := range []string{"dir/late", "gone", "retyped"} {
		g.put(name, name)
	}
	late, gone, retyped := g.node("dir/late"), g.node("gone"), g.node("retyped")
	g.node("gone")
	next := newImage(t, roomy)
	g.check(next.loadImages(g.saveImages()))
	next.put("dir/late", "late")
	g.check(os.Symlink(next.canary, next.dir+"/retyped"))

	next.reads(late, "late")
	for _, id := range []uint64{gone, retyped} {
		_, status := next.read(id)
		g.want("a file that the new image lacks", status, unix.ESTALE)
	}
	for _, lasts := range []bool{true, false} {
		if next.fs.Forget(gone, 1); (next.fs.byID[gone] != nil) != lasts {
			t.Error("the guest's two references were not restored")
		}
	}
}

func TestImagesAreMatchedInOrder(t *testing.T) {
	g := newImage(t, roomy)
	second := g.addImage("second", t.TempDir())
	number, state := g.attributes(second).Ino, g.saveImages()
	if err := newImage(t, roomy).loadImages(state); err == nil || !strings.Contains(err.Error(), "now has none") {
		t.Errorf("without the second image: %v", err)
	}

	next := newImage(t, roomy)
	next.addImage("renamed", t.TempDir())
	next.addImage("added", t.TempDir())
	g.check(next.loadImages(state))
	if got := next.lookup(fuse.FUSE_ROOT_ID, "second"); got.NodeId != second || got.Ino != number {
		t.Errorf("its old name leads to %v", &got)
	}
	if got := next.lookup(fuse.FUSE_ROOT_ID, "added"); got.NodeId <= g.fs.lastID {
		t.Errorf("a new image may be taken for an old node: %v", &got)
	}
	next.fs.withdraw("renamed")
	g.want("look up after its removal", next.fs.Lookup(nil, new(at(fuse.FUSE_ROOT_ID)), "second", &fuse.EntryOut{}), unix.ENOENT)
}

// forgedImages is a state with the image as node 2, its directory "dir" as node 3, and then more numbers and strings.
func forgedImages(more ...any) []byte {
	return forge(imagesFormat, append([]any{
		string(hello), strings.Repeat("s", 16), 9, 1,
		imageRecordTop, 2, unix.S_IFDIR, 1, "old", "/", imageRecordNode, 3, unix.S_IFDIR, 1, "dir", 2,
	}, more...))
}

func TestBadImageStatesAreRefused(t *testing.T) {
	file := func(id int, name string, dir int) []any {
		return []any{imageRecordNode, id, unix.S_IFREG, 1, name, dir}
	}
	for want, state := range map[string][]byte{
		"not a file server's": forged(),
		"checksum":            bytes.Replace(forgedImages(), []byte("dir"), []byte("did"), 1),
		"version 2":           slices.Concat([]byte(imageStateMagic), []byte{2}, forgedImages()),
		"not one entry":       forgedImages(file(4, "../canary", 2)...),
		"ID is taken":         forgedImages(file(3, "a", 2)...),
		"too large":           forgedImages(file(10, "a", 2)...),
		"two nodes":           forgedImages(file(4, "dir", 2)...),
		"in no directory":     forgedImages(slices.Concat(file(4, "a", 2), file(5, "b", 4))...),
		"more nodes":          forgedImages(slices.Concat(file(4, "a", 2), file(5, "b", 2), file(6, "c", 2))...),
		"has hard links":      forgedImages(imageRecordLinked, 4, unix.S_IFDIR, 1, "a", 2, 0),
		"after its end":       forgedImages(recordEnd),
		"is of no known kind": forgedImages(99),
		"a name is in no dir": forgedImages(imageRecordNode, 4, unix.S_IFDIR, 1, "itself", 4),
	} {
		g := newImage(t, limits{nodes: 3})
		if err := g.loadImages(g.file(state)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// FuzzLoadImages recomputes the checksum, as a forger would.
func FuzzLoadImages(f *testing.F) {
	good := forgedImages(imageRecordNode, 4, unix.S_IFDIR, 1, "up", 3, imageRecordLinked, 5, unix.S_IFREG, 1, "canary", 4, 6)
	good = good[:len(good)-crc32.Size]
	f.Add(good)
	for i := len(imageStateMagic) + len(hello); i < len(good); i++ {
		changed := slices.Clone(good)
		changed[i]++
		f.Add(changed)
	}
	f.Fuzz(func(t *testing.T, state []byte) {
		g := newImage(t, roomy)
		g.putLinked("inside", "dir/file", "twin")
		g.check(os.Symlink("../..", g.dir+"/dir/up"))
		if g.loadImages(g.file(binary.BigEndian.AppendUint32(slices.Clone(state), crc32.ChecksumIEEE(state)))) != nil {
			return
		}
		for _, id := range slices.Sorted(maps.Keys(g.fs.byID)) {
			g.fs.Lookup(nil, new(at(id)), "twin", &fuse.EntryOut{})
			if data, _ := g.read(id); data == "canary" {
				t.Error("the canary can be read")
			}
		}
	})
}

func TestStoredImageState(t *testing.T) {
	type knowledge struct {
		Files   map[string]identity
		Listing map[string]fuse.DirEntry
	}
	newServer := func(t *testing.T) *guest {
		g := newImage(t, roomy)
		g.put("a/b/deep", "deep")
		g.putLinked("linked", "a/linked", "twin")
		return g
	}
	fixtures.Keep(t, "image-server", func(t *testing.T, dir string) {
		g := newServer(t)
		files := map[string]identity{"a/b/deep": g.identify("a/b/deep"), "twin": g.identify("a/linked")}
		known, err := json.Marshal(knowledge{files, g.list(g.root)})
		g.check(err)
		state, err := io.ReadAll(io.NewSectionReader(g.saveImages(), 0, 1<<20))
		g.check(err)
		fixtures.Write(t, dir+"/images", state)
		fixtures.Write(t, dir+"/what-the-guest-knows.json", known)
	}, func(t *testing.T, dir string) {
		var known knowledge
		fixtures.Must(t, json.Unmarshal(fixtures.Read(t, dir+"/what-the-guest-knows.json"), &known))
		g := newServer(t)
		g.check(g.loadImages(g.file(fixtures.Read(t, dir+"/images"))))
		g.reads(known.Files["a/b/deep"].Node, "deep")
		for name, want := range known.Files {
			if got := g.identify(name); got != want {
				t.Errorf("%s was %v, and is %v", name, want, got)
			}
		}
		if got := g.list(g.root); !maps.Equal(got, known.Listing) {
			t.Errorf("the listing was %v, and is %v", known.Listing, got)
		}
	})
}
