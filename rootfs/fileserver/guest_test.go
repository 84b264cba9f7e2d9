package fileserver

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/share"
)

// guest sends requests to a filesystem with one share. It must never reach the canary file beside that share.
type guest struct {
	testing.TB
	fs          *filesystem
	root        uint64
	dir, canary string
}

var roomy = limits{nodes: 10_000, descriptors: 100, watches: 100, unnamedBytes: 1 << 20}

func newGuest(t testing.TB, l limits) *guest { return newGuestIn(t, t.TempDir(), l) }

func newGuestIn(t testing.TB, base string, l limits) *guest {
	g := &guest{TB: t, fs: newFilesystem("/proc/self/fd/", l), dir: base + "/share", canary: base + "/canary"}
	g.check(os.WriteFile(g.canary, []byte("canary"), 0o600))
	g.root = g.share("w", g.dir)
	t.Cleanup(func() {
		g.protect()
		_ = g.fs.watcher.events.Close()
		g.fs.mu.Lock()
		defer g.fs.mu.Unlock()
		for _, n := range g.fs.byID {
			if g.fs.dropLocks(n); n.fd >= 0 {
				closeFD(n.fd)
			}
		}
		for _, e := range g.fs.exports {
			e.overlap.close()
		}
		clear(g.fs.watcher.nodes)
	})
	return g
}

func (g *guest) share(name, dir string) uint64 {
	g.check(os.MkdirAll(dir, 0o755))
	return g.bind(share.Share{Source: dir, Target: "/" + name})
}

func (g *guest) bind(s share.Share) uint64 {
	fd, err := unix.Open(s.Source, unix.O_PATH, 0)
	g.check(err)
	s.Name = fmt.Sprint(g.fs.lastID)
	g.fs.mu.Lock()
	err = g.fs.export(pendingShare{s, s.Source, fd})
	g.fs.unlock()
	g.check(err)
	return g.lookup(fuse.FUSE_ROOT_ID, s.Name).NodeId
}

func (g *guest) check(err error) {
	g.Helper()
	if err != nil {
		g.Fatal(err)
	}
}

func (g *guest) want(what string, got fuse.Status, want unix.Errno) {
	g.Helper()
	if got != fuse.Status(want) {
		g.Errorf("%s: got %v, want %v", what, got, fuse.Status(want))
	}
}

// put writes a file on the host.
func (g *guest) put(name, content string) {
	g.check(os.MkdirAll(filepath.Dir(g.dir+"/"+name), 0o755))
	g.check(os.WriteFile(g.dir+"/"+name, []byte(content), 0o644))
}

func at(id uint64) fuse.InHeader { return fuse.InHeader{NodeId: id} }

func (g *guest) lookup(dir uint64, names ...string) (out fuse.EntryOut) {
	g.Helper()
	for _, name := range names {
		out = fuse.EntryOut{}
		g.want("look up "+name, g.fs.Lookup(nil, new(at(dir)), name, &out), 0)
		dir = out.NodeId
	}
	return out
}

func (g *guest) read(id uint64) (string, fuse.Status) {
	buf := make([]byte, 100)
	result, status := g.fs.Read(nil, &fuse.ReadIn{InHeader: at(id)}, buf)
	if !status.Ok() {
		return "", status
	}
	return string(buf[:result.Size()]), status
}

func (g *guest) write(id uint64, data string) fuse.Status {
	_, status := g.fs.Write(nil, &fuse.WriteIn{InHeader: at(id)}, []byte(data))
	return status
}

// notices returns the names and the nodes that the guest would now be told to invalidate.
func (g *guest) notices() (names []string, nodes map[uint64]bool) {
	nodes = map[uint64]bool{}
	return parseNotices(g.news(), nodes), nodes
}

// news returns the notices for the host's events so far. It leaves the other posted messages in the outbox.
func (g *guest) news() (notices []byte) {
	g.fs.readEvents()
	for rest := g.fs.takeOutbox(); len(rest) > 0; rest = rest[binary.NativeEndian.Uint32(rest):] {
		message := rest[:binary.NativeEndian.Uint32(rest)]
		if _, _, _, ok := fuselink.ParseAdvance(message); ok {
			g.fs.outbox = append(g.fs.outbox, message...)
		} else {
			notices = append(notices, message...)
		}
	}
	return notices
}

// parseNotices returns the names in a batch, and adds its nodes to a set.
func parseNotices(batch []byte, nodes map[uint64]bool) (names []string) {
	for rest := batch; len(rest) > 0; rest = rest[binary.NativeEndian.Uint32(rest):] {
		if int32(binary.NativeEndian.Uint32(rest[4:])) == -int32(fuse.NOTIFY_INVAL_INODE) {
			nodes[binary.NativeEndian.Uint64(rest[16:])] = true
		} else {
			name, _, _ := bytes.Cut(rest[32:], []byte{0})
			names = append(names, string(name))
		}
	}
	return names
}
