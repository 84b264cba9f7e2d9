package share_test

import (
	"bytes"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

type message = treesync.Message

// layerGuest speaks the write-back's protocol to the confined server.
type layerGuest struct {
	*rig
	out *treesync.Encoder
	in  *treesync.Decoder
}

func newLayerGuest(t *testing.T) *layerGuest {
	r := newRig(t)
	r.sh(r.host, "mkdir disk; mount -t tmpfs tmpfs disk")
	r.host += "/disk"
	t.Cleanup(func() { r.sh("/", "umount -l "+r.host) })
	r.sh(r.host, `mkdir -p image/tree/sub upper work root volume/inner outside; touch image/tree/sub/file; echo secret >outside/file
		mount -t overlay overlay -o lowerdir=image,upperdir=upper,workdir=work root; mount --bind outside volume/inner`)
	s := r.connect(share.Layers)
	return &layerGuest{r, treesync.NewEncoder(s), treesync.NewDecoder(s)}
}

// exchange returns the paths in the host's turn, and its failure.
func (g *layerGuest) exchange(layer string, messages ...message) (paths []string, failure string) {
	g.Helper()
	_, err := g.LayerStatus() // The server has then taken every layer.
	g.check(err)
	g.out.Send(message{Op: treesync.Begin, Target: layer})
	for _, m := range append(messages, message{Op: treesync.Commit, Flags: treesync.Pull}, message{Op: treesync.Ack}) {
		g.out.Send(m)
	}
	g.check(g.out.Flush())
	answered := make(chan error, 1)
	go func() {
		for {
			m, err := g.in.Next()
			if err != nil || m.Op == treesync.Ack {
				failure = m.Target
				answered <- err
				return
			} else if m.Path != "" && m.Op != treesync.Attrs {
				paths = append(paths, m.Path)
			}
		}
	}()
	select {
	case err := <-answered:
		g.check(err)
	case <-g.Done():
		g.Fatal(g.Err())
	}
	slices.Sort(paths)
	return paths, failure
}

func change(op treesync.Op, path string, mode uint32) message {
	return message{Op: op, Path: path, Attr: treesync.Attr{Mode: mode, UID: 12, GID: 34, Modified: unix.Timespec{Sec: 56}}}
}

func emptyFile(path string, mode uint32) message {
	m := change(treesync.File, path, unix.S_IFREG|mode)
	m.Flags = treesync.Last
	return m
}

// everyChange needs each system call that a write-back can make.
func everyChange() []message {
	program, link := emptyFile("dir/program", 0o6750), change(treesync.Node, "link", unix.S_IFLNK)
	program.Attr.Xattrs = []treesync.Xattr{
		{Name: "security.capability", Value: append([]byte{1, 0, 0, 2, 0x80}, make([]byte, 15)...)},
		{Name: "user.note", Value: []byte("a")},
	}
	link.Target = "nowhere"
	withoutNote := change(treesync.Attrs, "dir/program", program.Attr.Mode)
	withoutNote.Attr.Xattrs = program.Attr.Xattrs[:1]
	all := []message{
		change(treesync.Dir, "dir", unix.S_IFDIR|0o2700), program, program, withoutNote, link,
		change(treesync.Node, "fifo", unix.S_IFIFO),
		{Op: treesync.Link, Path: "second", Target: "dir/program"}, {Op: treesync.Rename, Path: "moved", Target: "dir"},
		{Op: treesync.Remove, Path: "tree"}, emptyFile("large", 0o600),
	}
	const chunk = 128 << 10
	for _, chunks := range []int64{2, 40} { // The first patch is written into the file, and the second into a copy.
		patch := change(treesync.File, "large", unix.S_IFREG|0o600)
		patch.Flags, patch.Attr.Size = treesync.Patch, chunks*chunk
		all = append(all, patch, message{Op: treesync.Hole, Attr: treesync.Attr{Size: chunk}})
		for i := int64(1); i < chunks; i++ {
			all = append(all, message{Op: treesync.Data, Offset: i * chunk, Data: bytes.Repeat([]byte("x"), chunk)})
		}
		all = append(all, message{Op: treesync.End})
	}
	return all
}

func TestConfinedServerCanWriteBackAndSend(t *testing.T) {
	g := newLayerGuest(t)
	record, err := os.Create(g.host + "/record")
	g.check(err)
	defer func() { g.check(record.Close()) }()
	g.check(os.Chtimes(record.Name(), time.Time{}, time.Unix(1, 0)))
	g.check(g.AddLayer(share.Layer{Name: "root", Source: g.host + "/root", Upper: g.host + "/upper", MaxBytes: 1 << 30,
		Record: record}))
	if paths, failure := g.exchange("root", everyChange()...); failure != "" || len(paths) > 0 {
		t.Fatalf("the host has sent %q, and failed with %q", paths, failure)
	}
	g.sh(g.host+"/root", `test "$(stat -c '%a %u:%g %Y %h' moved/program)" = "6750 12:34 56 2"; test -p fifo; test -L link
		test ! -e tree
		test $(tr -d x <large | wc -c) = 131072; test $(wc -c <large) = 5242880; test $(stat -c %Y ../record) -gt 1`)

	g.sh(g.host+"/root", "mkdir new; seq 99999 >new/file; ln new/file new/twin; ln -s file new/link; mkfifo new/fifo; rm fifo")
	if paths, failure := g.exchange("root"); strings.Join(paths, " ")+failure != "fifo new new/fifo new/file new/link new/twin" {
		t.Errorf("for the host's changes it has sent %q, and failed with %q", paths, failure)
	}
	listing := []message{change(treesync.List, "moved", unix.S_IFDIR|0o700), {Op: treesync.EndList}}
	if paths, failure := g.exchange("root", listing...); strings.Join(paths, " ")+failure != "moved moved/program" {
		t.Errorf("for an empty listing it has sent %q, and failed with %q", paths, failure)
	}
}

func TestConfinedServerKeepsAHostileStreamInItsLayer(t *testing.T) {
	g := newLayerGuest(t)
	g.check(g.AddLayer(share.Layer{Name: "volume", Source: g.host + "/volume", Compare: true}))
	g.check(g.AddLayer(share.Layer{Name: "root", Source: g.host + "/root", Upper: g.host + "/upper", ReadOnly: true}))
	if _, failure := g.exchange("root", everyChange()...); !strings.Contains(failure, "read-only") {
		t.Errorf("a read-only layer has failed with %q", failure)
	}

	// In the server's root, each number leads to one of its descriptors.
	hostile := []message{emptyFile("program", 0o6755), emptyFile("inner/file", 0o600), change(treesync.Node, "device", unix.S_IFCHR)}
	for _, target := range []string{"../outside", g.host + "/outside", "/3", "/7", "/8", "/9", "/10"} {
		link := change(treesync.Node, "link", unix.S_IFLNK)
		link.Target = target
		hostile = append(hostile, link, emptyFile("link/file", 0o600), change(treesync.Attrs, "link", unix.S_IFDIR),
			message{Op: treesync.Link, Path: "stolen", Target: "link/file"}, message{Op: treesync.Remove, Path: "link/file"})
	}
	if _, failure := g.exchange("volume", hostile...); failure == "" {
		t.Error("no change has failed")
	}
	g.sh(g.host, `grep secret outside/file
		test "$(echo outside/* upper/* volume/*)" = "outside/file upper/* volume/inner volume/link volume/program"
		test $(stat -c %a volume/program) = 755; test $(stat -c %h outside/file) = 1; umount volume/inner; test -f volume/inner/file`)

	g.out.Send(message{Op: treesync.Begin, Target: "volume"})
	g.out.Send(emptyFile("../outside/file", 0o600))
	g.check(g.out.Flush())
	if <-g.Done(); !strings.Contains(g.Err().Error(), treesync.ErrMalformed.Error()) {
		t.Errorf("a path that leaves the layer has ended the server with %v", g.Err())
	}
	g.sh(g.host, "grep secret outside/file")
}
