package layer

import (
	"bytes"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

var capability = treesync.Xattr{Name: "security.capability", Value: append([]byte{1, 0, 0, 2, 0x80}, make([]byte, 15)...)}

// everyUseOf returns each way in which a guest can name a path.
func everyUseOf(path string) map[string][]message {
	data, end := message{Op: treesync.Data, Data: []byte("hostile")}, message{Op: treesync.End}
	fresh, patch := mkdir(path), message{Op: treesync.File, Flags: treesync.Patch, Path: path, Attr: attr(unix.S_IFREG | 0o777)}
	fresh.Flags = treesync.Fresh
	attrs := func(kind uint32) []message {
		return []message{{Op: treesync.Attrs, Path: path, Attr: attr(kind|0o777, treesync.Xattr{Name: "user.hostile"})}}
	}
	return map[string][]message{
		"write":                {file(path, "hostile")},
		"patch":                {patch, data, {Op: treesync.Hole, Attr: treesync.Attr{Size: 9}}, end},
		"mkdir":                {mkdir(path), file(path+"/file", "hostile")},
		"empty":                {fresh},
		"symlink":              {symlink(path, "file")},
		"remove":               {{Op: treesync.Remove, Path: path}},
		"chmod as a file":      attrs(unix.S_IFREG),
		"chmod as a directory": attrs(unix.S_IFDIR),
		"chmod as a link":      attrs(unix.S_IFLNK),
		"link to":              {{Op: treesync.Link, Path: path, Target: "file"}},
		"patch a link from": {
			{Op: treesync.Link, Path: "new", Target: path}, {Op: patch.Op, Flags: patch.Flags, Path: "new", Attr: patch.Attr}, data, end,
		},
		"rename to":          {mkdir("new"), {Op: treesync.Rename, Path: path, Target: "new"}},
		"fill a rename from": {{Op: treesync.Rename, Path: "new", Target: path}, file("new/file", "hostile")},
		"list":               {{Op: treesync.List, Path: path, Attr: attr(unix.S_IFDIR)}, {Op: treesync.EndList}},
	}
}

// hostileTurns returns well-formed turns that try to leave a layer, or to leave something harmful in it.
func hostileTurns() map[string][]message {
	setID := file("program", "hostile")
	setID.Attr.Mode, setID.Attr.Xattrs = setID.Attr.Mode|unix.S_ISUID|unix.S_ISGID|0o111, []treesync.Xattr{capability}
	turns := map[string][]message{
		"a set-ID program":  {setID},
		"set-ID bits added": {{Op: treesync.Attrs, Path: "file", Attr: setID.Attr}},
		"a file as a dir":   {{Op: treesync.Dir, Path: "file", Attr: attr(unix.S_IFREG | unix.S_ISUID)}},
		"a dir's bits":      {{Op: treesync.Attrs, Path: "file", Attr: attr(unix.S_IFDIR | unix.S_ISUID | 0o755)}},
		"a dir as a file": {
			{Op: treesync.File, Flags: treesync.Last, Path: "new", Attr: attr(unix.S_IFDIR | unix.S_ISUID | 0o755)},
		},
		"a character device":  {{Op: treesync.Node, Path: "new", Attr: attr(unix.S_IFCHR | 0o666)}},
		"a block device":      {{Op: treesync.Node, Path: "new", Attr: attr(unix.S_IFBLK | 0o666)}},
		"a device's mode":     {{Op: treesync.Attrs, Path: "null", Attr: attr(unix.S_IFCHR | 0o666)}},
		"a dir into itself":   {mkdir("a"), mkdir("a/b"), {Op: treesync.Rename, Path: "a/b/c", Target: "a"}},
		"a dir over its own":  {mkdir("a"), mkdir("a/b"), {Op: treesync.Rename, Path: "a", Target: "a/b"}},
		"data for no file":    {{Op: treesync.Data, Data: []byte("hostile")}, {Op: treesync.End}},
		"a link in a removal": {mkdir("a"), symlink("a/b", "../../outside"), {Op: treesync.Remove, Path: "a"}},
	}
	swap := []message{
		mkdir("swapped"), file("swapped/file", "fine"), symlink("swapped", "../outside"), symlink("made", "../outside/file"),
	}
	for _, path := range []string{"to-file", "to-dir", "to-dir/file", "to-dir/dir", "to-dir/new", "fifo", "null", "made",
		"swapped/file"} {
		for use, messages := range everyUseOf(path) {
			turns[use+" "+path] = slices.Concat(swap, messages)
		}
	}
	return turns
}

func TestHostileStreamReachesNothingOutsideTheLayer(t *testing.T) {
	s, out := newServer(t)
	for name, messages := range hostileTurns() {
		t.Run(name, func(t *testing.T) {
			r := newRigOn(t, s, out)
			for _, layer := range []string{"root", "volume"} {
				r.add(share.Layer{Name: layer})
				r.equal("the end of the stream", r.Serve(bytes.NewReader(turnOf(layer, messages...))), io.EOF)
			}
			r.checkContained()
		})
	}
}

func TestMalformedStreamEndsTheServerAndChangesNothing(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "volume"})
	before := r.describe("volume")
	streams := map[string][]byte{
		"an unknown tree":       turnOf("outside", file("new", "hostile")),
		"a tree by its path":    turnOf(r.dir+"/volume", file("new", "hostile")),
		"a change with no tree": encode(file("new", "hostile")),
		"a second Begin":        turnOf("volume", message{Op: treesync.Begin, Target: "volume"}),
		"the host's message":    turnOf("volume", message{Op: treesync.Want, Path: "file"}),
		"an entry of no list":   turnOf("volume", message{Op: treesync.Entry, Path: "file"}),
		"an oversized frame":    append(encode(message{Op: treesync.Begin, Target: "volume"}), 0x7f, 0xff, 0xff, 0xff),
		"too much data":         turnOf("volume", file("new", strings.Repeat("x", 200<<10))),
	}
	for _, name := range []string{"trusted.overlay.redirect", "trusted.overlay.opaque", "security.ima"} {
		m := mkdir("dir")
		m.Attr.Xattrs = []treesync.Xattr{{Name: name, Value: []byte("/outside")}}
		streams[name] = turnOf("volume", m)
	}
	for _, path := range []string{"../outside/file", "dir/../../outside/file", r.dir + "/outside/file", "..", "dir/.."} {
		for use, messages := range everyUseOf(path) {
			if use != "rename to" { // Its first message is in order.
				streams[use+" "+path] = turnOf("volume", messages...)
			}
		}
	}
	for name, stream := range streams {
		r.equal(name, r.Serve(bytes.NewReader(stream)), treesync.ErrMalformed)
	}
	r.equal("the layer", r.describe("volume"), before)
	r.checkContained()
}

// pause is a part of a stream that has no bytes, and runs once the server has handled all that came before it.
type pause func()

func (p pause) Read([]byte) (int, error) {
	p()
	return 0, io.EOF
}

func TestLinkThatIsSwappedInDuringAFileIsNotFollowed(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "volume"})
	start := encode(message{Op: treesync.Begin, Target: "volume"},
		message{Op: treesync.File, Path: "dir/file", Attr: attr(unix.S_IFREG)})
	rest := encode(message{Op: treesync.Data, Data: []byte("hostile")}, message{Op: treesync.End}, file("dir/new", "hostile"),
		file("other", "fine"), file("dir/file", "hostile"), message{Op: treesync.Commit, Flags: treesync.Pull},
		message{Op: treesync.Ack})
	swap := pause(func() {
		r.check(os.Rename(r.dir+"/volume/dir", r.dir+"/volume/moved"), os.Symlink("../outside", r.dir+"/volume/dir"))
	})
	r.equal("the end of the stream", r.Serve(io.MultiReader(bytes.NewReader(start), swap, bytes.NewReader(rest))), io.EOF)
	r.checkContained()
}

func TestFileThatIsCutShortLeavesNothing(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "volume"})
	before := r.describe("volume")
	for _, path := range []string{"file", "new"} {
		stream := encode(message{Op: treesync.Begin, Target: "volume"},
			message{Op: treesync.File, Path: path, Attr: attr(unix.S_IFREG)},
			message{Op: treesync.Data, Data: []byte("half")})
		r.equal("the end of the stream", r.Serve(bytes.NewReader(stream)), io.EOF)
	}
	r.equal("the layer", r.describe("volume"), before)
}

func TestOnlyARootKeepsSetIDBitsAndCapabilities(t *testing.T) {
	r := newRig(t)
	for layer, kept := range map[string]bool{"root": true, "volume": false} {
		r.add(share.Layer{Name: layer})
		_, failure := r.exchange(layer, hostileTurns()["a set-ID program"]...)
		r.equal("the failure", failure, "")
		info, err := os.Stat(r.dir + "/" + layer + "/program")
		r.check(err)
		_, err = unix.Getxattr(r.dir+"/"+layer+"/program", capability.Name, nil)
		r.equal("what the "+layer+" keeps", []bool{info.Mode()&os.ModeSetuid != 0, info.Mode()&os.ModeSetgid != 0, err == nil},
			[]bool{kept, kept, kept})
	}
}

func TestLayerIsHeldToItsSize(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "root", MaxBytes: 1 << 20})
	var flood []message
	for _, name := range "abcdefghijklmnopqrstuvwxyz" {
		flood = append(flood, file(string(name), strings.Repeat("x", 100<<10)))
	}
	_, failure := r.exchange("root", flood...)
	r.equal("the failure", failure, "write more than 1 MiB for this root: disk quota exceeded")
	var used int64
	r.walk("upper", func(_ string, st *unix.Stat_t, _ []string) { used += st.Blocks * 512 })
	r.equal("whether the layer is about full", used > 900<<10 && used < 1200<<10, true)

	r.exchange("root", message{Op: treesync.Remove, Path: "a"}, message{Op: treesync.Remove, Path: "b"}, file("fits", "now"))
	_, err := os.Stat(r.dir + "/root/fits")
	r.check(err)
}

// confineLinks makes each symbolic link of a stream lead to the files that the test watches, and to no others on this machine.
func confineLinks(stream []byte) (messages []message) {
	for in := treesync.NewDecoder(bytes.NewReader(stream)); ; {
		m, err := in.Next()
		if err != nil { // FuzzDecoder covers the rest.
			return messages
		}
		if m.Data = slices.Clone(m.Data); m.Op == treesync.Node {
			targets := []string{"outside", "outside/file", "outside/dir", "outside/new"}
			m.Target = strings.Repeat("../", 1+strings.Count(m.Path, "/")) + targets[len(m.Target)%len(targets)]
		}
		messages = append(messages, m)
	}
}

func FuzzStream(f *testing.F) {
	turns := hostileTurns()
	for i, name := range slices.Sorted(maps.Keys(turns)) {
		if i%5 == 0 { // The test above tries them all.
			f.Add(turnOf([]string{"root", "volume"}[i%2], turns[name]...))
		}
	}
	f.Add(turnOf("root", message{Op: treesync.List, Attr: attr(unix.S_IFDIR)},
		message{Op: treesync.Entry, Flags: treesync.Lower, Path: "dir"},
		message{Op: treesync.Entry, Flags: treesync.Removed, Path: "file"}, message{Op: treesync.EndList}))
	s, out := newServer(f)
	f.Fuzz(func(t *testing.T, stream []byte) {
		if bytes.Contains(stream, []byte(secret)) {
			return
		}
		r := newRigOn(t, s, out)
		r.add(share.Layer{Name: "root", MaxBytes: 8 << 20})
		r.add(share.Layer{Name: "volume", Basis: share.Basis{Winner: share.NewerWins}})
		_ = r.Serve(bytes.NewReader(encode(confineLinks(stream)...))) // A stream always ends in an error.
		r.checkContained()
	})
}
