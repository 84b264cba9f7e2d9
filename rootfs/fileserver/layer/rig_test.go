package layer

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

type message = treesync.Message

const secret = "what the guest must not read"

// output keeps what a server sends.
type output struct {
	mu   sync.Mutex
	sent []byte
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.sent = append(o.sent, p...)
	return len(p), nil
}

func (o *output) take() (sent []byte) {
	o.mu.Lock()
	defer o.mu.Unlock()
	sent, o.sent = o.sent, nil
	return sent
}

func newServer(t testing.TB) (*Server, *output) {
	out := &output{}
	s := New(out, Options{Descriptors: treesync.OwnDescriptors, NoteWork: func() {}})
	t.Cleanup(func() { s.locked(s.watcher.loseInotify) })
	return s, out
}

// loseInotify leaves the watcher as it is on a host that has none to spare.
func (w *watcher) loseInotify() {
	_ = w.inotify.Close() // It may be closed already.
	w.fd = -1
}

// rig is a server with the layers "root" and "volume". They are on the same mount as the files outside, and the server is not
// confined, so only its own checks stand in a guest's way.
type rig struct {
	testing.TB
	*Server
	out    *output
	dir    string
	before string
}

func (r *rig) check(errs ...error) {
	r.Helper()
	if err := errors.Join(errs...); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func (r *rig) mount(kind, dir, options string) {
	if err := unix.Mount(kind, dir, kind, 0, options); err == unix.EPERM {
		r.Skip("this needs root, as `make test-unit` has")
	} else {
		r.check(err)
	}
	r.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
}

func (r *rig) write(path, content string) {
	r.Helper()
	r.check(os.MkdirAll(filepath.Dir(r.dir+"/"+path), 0o755), os.WriteFile(r.dir+"/"+path, []byte(content), 0o644))
}

func newRig(t testing.TB) *rig {
	s, out := newServer(t)
	return newRigOn(t, s, out)
}

// newRigOn makes the files, but adds no layer.
func newRigOn(t testing.TB, s *Server, out *output) *rig {
	r := &rig{TB: t, Server: s, out: out, dir: t.TempDir()}
	r.mount("tmpfs", r.dir, "size=16m")
	r.write("outside/file", secret)
	r.write("outside/dir/file", secret)
	for _, dir := range []string{"image", "volume"} {
		r.write(dir+"/file", "a file")
		r.write(dir+"/dir/file", "a file")
		dir = r.dir + "/" + dir
		r.check(os.Symlink(r.dir+"/outside", dir+"/to-dir"), os.Symlink("../outside/file", dir+"/to-file"),
			unix.Mkfifo(dir+"/fifo", 0o600),
			unix.Mknod(dir+"/null", unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	}
	r.check(os.Mkdir(r.dir+"/upper", 0o755), os.Mkdir(r.dir+"/work", 0o700), os.Mkdir(r.dir+"/root", 0o700))
	r.mount("overlay", r.dir+"/root", fmt.Sprintf("lowerdir=%[1]s/image,upperdir=%[1]s/upper,workdir=%[1]s/work,index=off", r.dir))
	r.before = r.describe("outside", "image")
	return r
}

func (r *rig) add(l share.Layer) {
	dirs := []string{l.Name}
	if l.Compare = true; l.Name == "root" {
		l.Upper, dirs = r.dir+"/upper", append(dirs, "upper")
	}
	var fds []int
	for _, dir := range dirs {
		fd, err := unix.Open(r.dir+"/"+dir, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		r.check(err)
		fds = append(fds, fd)
	}
	r.check(r.Add(l, fds))
	r.Cleanup(func() { r.Remove(l.Name) })
}

func (r *rig) walk(dir string, visit func(path string, st *unix.Stat_t, xattrs []string)) {
	r.check(filepath.WalkDir(r.dir+"/"+dir, func(path string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err := errors.Join(err, unix.Lstat(path, &st)); errors.Is(err, unix.ENAMETOOLONG) {
			return nil
		} else if err != nil {
			return err
		}
		names := make([]byte, 64<<10)
		n, _ := unix.Llistxattr(path, names)
		visit(path, &st, strings.Split(string(names[:max(n, 0)]), "\x00"))
		return nil
	}))
}

// describe returns a text that any change below the directories alters.
func (r *rig) describe(dirs ...string) string {
	var text strings.Builder
	for _, dir := range dirs {
		r.walk(dir, func(path string, st *unix.Stat_t, xattrs []string) {
			var content []byte
			if st.Mode&unix.S_IFMT == unix.S_IFREG {
				content, _ = os.ReadFile(path)
			}
			fmt.Fprintln(&text, path, st.Mode, st.Uid, st.Gid, st.Nlink, st.Mtim, st.Ctim, xattrs, string(content))
		})
	}
	return text.String()
}

// checkContained checks what must hold whatever a guest has sent.
func (r *rig) checkContained() {
	r.Helper()
	r.equal("the files outside", r.describe("outside", "image"), r.before)
	r.equal("whether the guest was sent a file from outside", bytes.Contains(r.out.take(), []byte(secret)), false)
	top, err := os.ReadDir(r.dir)
	r.check(err)
	r.equal("the names beside the layers", top, "[d image/ d outside/ d root/ d upper/ d volume/ d work/]")
	for _, dir := range []string{"upper", "volume"} {
		r.walk(dir, func(path string, st *unix.Stat_t, xattrs []string) {
			a, isVolume := treesync.Attr{Mode: st.Mode}, dir == "volume"
			// An overlay marks a removed file with the device 0. The host's own device can move only with its directory.
			if a.IsDevice() && st.Rdev != 0 && (path != r.dir+"/volume/null" || st.Nlink > 1) {
				r.Errorf("%s is a device", path)
			}
			if isVolume && !a.Is(unix.S_IFDIR) && st.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
				r.Errorf("%s has the mode %o", path, st.Mode)
			}
			for _, name := range xattrs {
				if strings.HasPrefix(name, "trusted.") && (isVolume || name == "trusted.overlay.redirect") ||
					name == "security.capability" && isVolume || name == "security.ima" {
					r.Errorf("%s has the attribute %s", path, name)
				}
			}
		})
	}
}

func encode(messages ...message) []byte {
	var all bytes.Buffer
	out := treesync.NewEncoder(&all)
	for _, m := range messages {
		out.Send(m)
	}
	_ = out.Flush() // A buffer takes every write.
	return all.Bytes()
}

// turnOf is a whole exchange on the guest's part, which also pulls.
func turnOf(layer string, messages ...message) []byte {
	return bytes.Join([][]byte{
		encode(message{Op: treesync.Begin, Target: layer}), encode(messages...),
		encode(message{Op: treesync.Commit, Flags: treesync.Pull}, message{Op: treesync.Ack}),
	}, nil)
}

// exchange returns the names that the host sends, and its failure.
func (r *rig) exchange(layer string, messages ...message) (sent []string, failure string) {
	r.Helper()
	r.out.take()
	r.equal("the end of the stream", r.Serve(bytes.NewReader(turnOf(layer, messages...))), io.EOF)
	for in := treesync.NewDecoder(bytes.NewReader(r.out.take())); ; {
		m, err := in.Next()
		switch r.check(err); m.Op {
		case treesync.Ack:
			return sent, m.Target
		case treesync.Dir, treesync.File, treesync.Node, treesync.Link, treesync.Remove:
			sent = append(sent, m.Path)
		}
	}
}

func attr(mode uint32, xattrs ...treesync.Xattr) treesync.Attr {
	return treesync.Attr{Mode: mode, UID: 12, GID: 34, Xattrs: xattrs}
}

func file(path, content string) message {
	m := message{Op: treesync.File, Flags: treesync.Last, Path: path, Attr: attr(unix.S_IFREG | 0o666), Data: []byte(content)}
	m.Attr.Size = int64(len(content))
	return m
}

func mkdir(path string) message {
	return message{Op: treesync.Dir, Path: path, Attr: attr(unix.S_IFDIR | 0o777)}
}

func symlink(path, target string) message {
	return message{Op: treesync.Node, Path: path, Target: target, Attr: attr(unix.S_IFLNK | 0o777)}
}
