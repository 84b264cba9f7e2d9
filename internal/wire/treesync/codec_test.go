package treesync

import (
	"bytes"
	"errors"
	"io"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/test/fixtures"
)

// everyMessage has each op, each flag and each field. The stored sample is its encoding, so it must not change.
func everyMessage() []Message {
	file := Attr{
		Mode: unix.S_IFREG | 0o4751, UID: 1000, GID: 4000000000, Size: 1 << 40, Modified: unix.Timespec{Sec: -5, Nsec: 999999999},
		Changed: 1767323045000000006, Xattrs: []Xattr{{"security.capability", []byte{1, 0, 2}}, {"user.note", []byte("a note")}},
	}
	dir := Attr{Mode: unix.S_IFDIR | 0o1777}
	return []Message{
		{Op: Begin, Flags: Repair, Target: "c0ffee-root"},
		{Op: Dir, Flags: Fresh, Path: "dir", Attr: dir},
		{Op: File, Flags: Last, Path: "dir/small", Attr: file, Data: []byte("content")},
		{Op: File, Flags: Patch, Path: "dir/large", Attr: file},
		{Op: Data, Offset: 1 << 33, Data: []byte("a part")},
		{Op: Hole, Offset: 4096, Attr: Attr{Size: 8192}},
		{Op: End, Flags: Abort},
		{Op: Node, Path: "link", Target: "../anywhere", Attr: Attr{Mode: unix.S_IFLNK | 0o777, Size: 11}},
		{Op: Link, Path: "second", Target: "dir/small"},
		{Op: Rename, Path: "moved", Target: "dir"},
		{Op: Remove, Path: "moved/\xff"},
		{Op: Attrs, Attr: dir},
		{Op: List, Path: "etc", Attr: dir},
		{Op: Entry, Flags: Lower, Path: "passwd"},
		{Op: Entry, Flags: Removed, Path: "shadow"},
		{Op: EndList},
		{Op: Commit, Flags: Pull},
		{Op: Want, Path: "etc/hosts"},
		{Op: WantList, Path: "usr"},
		{Op: Ack, Target: "write /etc: no space left on device"},
		{Op: Pending, Target: "c0ffee-root"},
	}
}

func encode(messages ...Message) []byte {
	var all bytes.Buffer
	out := NewEncoder(&all)
	for _, m := range messages {
		out.Send(m)
	}
	_ = out.Flush() // A buffer takes every write.
	return all.Bytes()
}

// decode returns the messages before the first error.
func decode(stream []byte) (all []Message, err error) {
	for in := NewDecoder(bytes.NewReader(stream)); ; {
		m, err := in.Next()
		if err != nil {
			return all, err
		}
		m.Data = append([]byte(nil), m.Data...)
		all = append(all, m)
	}
}

// A snapshot contains the agent of the release that saved it, which goes on speaking that release's encoding.
func TestStoredEncoding(t *testing.T) {
	fixtures.Keep(t, "write-back", func(t *testing.T, dir string) {
		fixtures.Write(t, dir+"/messages", encode(everyMessage()...))
	}, func(t *testing.T, dir string) {
		stream := fixtures.Read(t, dir+"/messages")
		got, err := decode(stream)
		fixtures.Equal(t, "the end of the stream", err, io.EOF)
		fixtures.Equal(t, "what a saved guest sends", got, everyMessage())
		fixtures.Equal(t, "what a saved guest is sent", encode(everyMessage()...), stream)
	})
}

func TestDecoderRefusesWhatNoHonestPeerSends(t *testing.T) {
	withXattr := func(name string) []byte {
		return encode(Message{Op: Attrs, Attr: Attr{Xattrs: []Xattr{{name, []byte("y")}}}})
	}
	trailing := append(encode(Message{Op: Commit}), 0)
	trailing[3]++
	streams := map[string][]byte{
		"an unknown op":           encode(Message{Op: 99}),
		"a path in an entry":      encode(Message{Op: Entry, Path: "a/b"}),
		"a path in data":          encode(Message{Op: Data, Path: "a"}),
		"a negative offset":       encode(Message{Op: Data, Offset: -1}),
		"a negative size":         encode(Message{Op: Hole, Attr: Attr{Size: -1}}),
		"too much data":           encode(Message{Op: Data, Data: make([]byte, chunkSize+1)}),
		"the owner -1":            encode(Message{Op: Attrs, Attr: Attr{UID: math.MaxUint32}}),
		"the time UTIME_NOW":      encode(Message{Op: Attrs, Attr: Attr{Modified: unix.Timespec{Nsec: unix.UTIME_NOW}}}),
		"an overlay's xattr":      withXattr("trusted.overlay.redirect"),
		"a security label":        withXattr("security.selinux"),
		"a capability and a NUL":  withXattr("security.capability\x00"),
		"a frame of 4 GiB":        {0xff, 0xff, 0xff, 0xff},
		"an empty frame":          {0, 0, 0, 0},
		"bytes after the message": trailing,
	}
	for _, path := range []string{
		"", ".", "..", "../a", "a/..", "a/../../b", "/a", "a/", "a//b", "a/./b", "a\x00b",
		strings.Repeat("n", maxName+1), strings.Repeat("n/", MaxPath/2) + "n",
	} {
		for _, op := range []Op{Dir, File, Node, Link, Rename, Remove, Want, Entry, Attrs, List} {
			if path != "" || op != Attrs && op != List {
				streams[string(rune('A'+op))+" at "+path] = encode(Message{Op: op, Path: path, Target: "fine"})
			}
		}
		streams["a link to "+path] = encode(Message{Op: Link, Path: "fine", Target: path})
		streams["a rename of "+path] = encode(Message{Op: Rename, Path: "fine", Target: path})
	}
	for name, stream := range streams {
		if got, err := decode(stream); len(got) > 0 || !errors.Is(err, ErrMalformed) {
			t.Errorf("%.80q: got %d messages, and %v", name, len(got), err)
		}
	}
}

func FuzzDecoder(f *testing.F) {
	for _, m := range everyMessage() {
		f.Add(encode(m))
	}
	f.Add(encode(everyMessage()...))
	f.Add(encode(Message{Op: Link, Path: "a/../..", Target: "/etc"}))
	f.Fuzz(func(t *testing.T, stream []byte) {
		messages, _ := decode(stream)
		for _, m := range messages {
			paths := []string{m.Path}
			if m.Op == Link || m.Op == Rename {
				paths = append(paths, m.Target)
			}
			if slices.ContainsFunc(paths, func(p string) bool { return p != "" && (!filepath.IsLocal(p) || filepath.Clean(p) != p) }) {
				t.Errorf("a path in %q may leave the tree", paths)
			}
			for _, x := range m.Attr.Xattrs {
				if strings.HasPrefix(x.Name, "trusted.") || strings.HasPrefix(x.Name, "security.") && x.Name != capabilityXattr {
					t.Errorf("the attribute %q was let through", x.Name)
				}
			}
		}
		again, _ := decode(encode(messages...))
		fixtures.Equal(t, "the messages after another encoding", again, messages)
	})
}
