package fileserver

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// forged is a state with the share as node 2, directories 3 and 4, a file 5, and then more numbers and strings.
func forged(more ...any) []byte {
	return forge(sharesFormat, append([]any{
		string(hello), strings.Repeat("s", 16), 9, 1,
		recordNode, 2, 2, unix.S_IFDIR, 1, 2, recordShare, 2, "old", "/w", 0,
		recordNode, 3, 2, unix.S_IFDIR, 1, 3, recordNode, 4, 2, unix.S_IFDIR, 1, 4, recordNode, 5, 2, unix.S_IFREG, 1, 5,
	}, more...))
}

func forge(format stateFormat, fields []any) []byte {
	var state bytes.Buffer
	w := newStateWriter(&state, format)
	for _, field := range fields {
		if text, ok := field.(string); ok {
			w.text(text)
		} else {
			w.numbers(uint64(field.(int)))
		}
	}
	_ = w.finish()
	return state.Bytes()
}

func TestBadStatesAreRefused(t *testing.T) {
	good := forged(recordName, 5, 2, "file")
	for _, c := range []struct {
		state []byte
		want  string
	}{
		{nil, "not a file server's"},
		{good[:len(good)-9], "checksum"},
		{bytes.Replace(good, []byte("file"), []byte("fill"), 1), "checksum"},
		{slices.Concat([]byte(stateMagic), []byte{2}, good), "version 2"},
		{forged(recordName, 3, 2, ".."), "not one entry"},
		{forged(recordName, 5, 2, "../canary"), "not one entry"},
		{forged(recordName, 5, 2, "file\x00"), "not one entry"},
		{forged(recordName, 5, 2, 1<<40), "too large"},
		{forged(recordPath, 5, "../canary"), "not plain"},
		{forged(recordPath, 5, "/etc/passwd"), "not plain"},
		{forged(recordName, 3, 4, "a", recordName, 4, 3, "b"), "in no directory"},
		{forged(recordName, 3, 2, "a", recordName, 2, 3, "b"), "two places"},
		{forged(recordName, 8, 2, "a"), "unknown node"},
		{forged(recordNode, 5, 2, unix.S_IFREG, 1, 5), "ID is taken"},
		{forged(recordNode, 1, 2, unix.S_IFDIR, 1, 5), "ID is taken"},
		{forged(recordNode, 10, 2, unix.S_IFREG, 1, 5), "too large"},
		{forged(recordNode, 6, 2, unix.S_IFBLK, 1, 6, recordUnnamed, 6, 0o600, 0, 0, 0, 0), "needs a name"},
		{forged(recordUnnamed, 5, 0o600, os.Getuid(), os.Getgid(), 0, 0, 99, "eleven byte", 0, ""), "too much data"},
		{forged(recordEnd), "after its end"},
		{forged(99), "no known kind"},
	} {
		g := newGuest(t, limits{nodes: 10, descriptors: 10, watches: 10, unnamedBytes: 10})
		if _, err := g.tryLoad(g.file(c.state)); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

// FuzzLoad recomputes the checksum, as a forger would.
func FuzzLoad(f *testing.F) {
	good := forged(recordName, 3, 2, "dir", recordPath, 4, "dir/up", recordUnnamed, 5, 0o4755, 0, 0, 0, 0, 4, "data", 0, "",
		recordNode, 6, 2, unix.S_IFREG, 1, 6, recordName, 6, 4, "canary", recordExpired, 2, "absent")
	good = good[:len(good)-crc32.Size]
	f.Add(good)
	for i := len(stateMagic) + len(hello); i < len(good); i++ {
		changed := slices.Clone(good)
		changed[i]++
		f.Add(changed)
	}
	f.Fuzz(func(t *testing.T, state []byte) {
		g := newGuest(t, roomy)
		g.put("dir/file", "")
		g.check(os.Symlink("../..", g.dir+"/dir/up"))
		if _, err := g.tryLoad(g.file(binary.BigEndian.AppendUint32(slices.Clone(state), crc32.ChecksumIEEE(state)))); err != nil {
			return
		}
		for id := range g.fs.byID {
			if data, _ := g.read(id); data == "canary" {
				t.Error("the canary can be read")
			}
			if got := g.attributes(id); got.Mode&unix.S_IFMT == unix.S_IFREG && got.Mode&unix.S_ISUID != 0 {
				t.Error("a bind has a setuid file")
			}
		}
	})
}
