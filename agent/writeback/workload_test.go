package writeback

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

const capabilityXattr = "security.capability"

var (
	xattrNames = []string{"user.a", "user.b", "system.posix_acl_access", "system.posix_acl_default", capabilityXattr}
	longName   = strings.Repeat("L", 250)
)

// workload makes random changes. It uses few names, so that it often meets the image's files and its own.
type workload struct {
	*rig
	*rand.Rand
	source *rand.ChaCha8
	// dirs and others are the paths that exist, as of the start of the step.
	dirs, others []string
	open         []*writer
	log          []string
	// repairs counts the comparisons that have followed a failure, and imports the changes that the host has sent.
	repairs, imports int
}

func newWorkload(r *rig, seed int) *workload {
	source := rand.NewChaCha8([32]byte(fmt.Appendf(nil, "%32d", seed)))
	w := &workload{rig: r, Rand: rand.New(source), source: source}
	r.Cleanup(func() {
		w.closeAll()
		if r.Failed() {
			r.Log(shorten(strings.Join(w.log, "\n")))
		}
	})
	return w
}

func (w *workload) logf(format string, args ...any) {
	w.log = append(w.log, fmt.Sprintf(format, args...))
}

func (w *workload) closeAll() {
	for _, f := range w.open {
		_ = f.close() // The descriptor is open.
	}
	w.open = nil
}

func pick[T any](w *workload, from ...T) T { return from[w.IntN(len(from))] }

func (w *workload) bytes(n int) []byte {
	data := make([]byte, n)
	_, _ = w.source.Read(data) // It never fails.
	return data
}

// survey finds the paths of a side. It takes only one of a chain of long names, or they would outnumber the rest.
func (w *workload) survey(s side) {
	w.dirs, w.others = nil, nil
	_ = walk(s.view, "", func(_, path string, st *unix.Stat_t) error { // A round may remove a file meanwhile.
		if st.Mode&unix.S_IFMT != unix.S_IFDIR {
			w.others = append(w.others, path)
		} else if !strings.HasSuffix(path, longName) {
			w.dirs = append(w.dirs, path)
		}
		return nil
	})
}

func (w *workload) name() string { return pick(w, "a", "b", "c", "d", "e") }

// place is a path that may or may not exist.
func (w *workload) place() string { return treesync.Join(pick(w, w.dirs...), w.name()) }

func (w *workload) oneOf(paths []string) string {
	if len(paths) == 0 {
		return w.place()
	}
	return pick(w, paths...)
}

func (w *workload) file() string     { return w.oneOf(w.others) }
func (w *workload) subdir() string   { return w.oneOf(w.dirs[1:]) }
func (w *workload) existing() string { return pick(w, w.file, w.subdir)() }

// do makes one call in the guest. Many calls fail, as for a name that is taken, and then change nothing.
func (w *workload) do(what, path string, call func(short string) error) {
	w.logf("%s %s: %v", what, path, at(w.guest.view, path, call))
}

func (w *workload) doWithTwo(what, from, to string, call func(from, to string) error) {
	w.logf("%s %s %s: %v", what, from, to, atBoth(w.guest.view, from, to, call))
}

func (w *workload) step() {
	w.survey(w.guest)
	pick(w, w.create, w.create, w.create, w.edit, w.edit, w.writeOpen, w.setAttribute, w.setAttribute, w.mkdir, w.mkdir, w.makeNode,
		w.link, w.link, w.rename, w.rename, w.rename, w.exchange, w.remove, w.replace, w.rare)()
}

func (w *workload) size() int {
	return pick(w, 0, w.IntN(100), w.IntN(100), w.IntN(10<<10), w.IntN(200<<10), largeFile+w.IntN(100<<10))
}

func (w *workload) create() {
	path, size := w.place(), w.size()
	f, err := w.openWriter(path, unix.O_TRUNC)
	if w.logf("write %d bytes to %s: %v", size, path, err); err == nil {
		w.check(f.writeAt(w.bytes(size), 0), f.close())
	}
}

func (w *workload) edit() {
	path := w.file()
	f, err := w.openWriter(path, 0)
	if w.logf("open %s: %v", path, err); err != nil {
		return
	}
	if w.modify(f); w.IntN(4) == 0 {
		w.logf("  keep it open as %d", f.fd)
		w.open = append(w.open, f)
	} else {
		w.check(f.close())
	}
}

func (w *workload) modify(f *writer) {
	size := f.size()
	within, length := w.Int64N(size+1), 1+w.IntN(20<<10)
	how := pick(w, "overwrite", "append", "truncate", "extend", "punch", "write past the end")
	w.logf("  %s, with %d of %d, and %d", how, within, size, length)
	switch how {
	case "overwrite":
		w.check(f.writeAt(w.bytes(length), within))
	case "append":
		w.check(f.writeAt(w.bytes(length), size))
	case "truncate":
		w.check(f.truncate(within))
	case "extend":
		w.check(f.truncate(size + int64(w.size())))
	case "punch":
		w.check(f.punch(within, int64(length)))
	default:
		w.check(f.writeAt(w.bytes(length), size+int64(w.size())))
	}
}

func (w *workload) writeOpen() {
	if len(w.open) == 0 {
		return
	}
	i := w.IntN(len(w.open))
	w.logf("use %d", w.open[i].fd)
	if w.modify(w.open[i]); w.IntN(3) == 0 {
		w.logf("  close it")
		w.check(w.open[i].close())
		w.open = slices.Delete(w.open, i, i+1)
	}
}

// acl gives one more user some rights.
func acl(user uint32) []byte {
	value := binary.LittleEndian.AppendUint32(nil, 2)
	for _, tag := range []uint32{0x01, 0x02, 0x04, 0x10, 0x20} {
		value = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(value, 5<<16|tag), user)
	}
	return value
}

func (w *workload) setAttribute() {
	path, n := pick(w, w.existing(), w.existing(), pick(w, w.dirs...)), w.IntN(0o10000)
	name := pick(w, xattrNames...)
	value := acl(uint32(n))
	if name == capabilityXattr {
		value = append([]byte{1, 0, 0, 2, byte(n) | 1}, make([]byte, 15)...)
	}
	calls := map[string]func(string) error{
		"chmod": func(p string) error { return unix.Chmod(p, uint32(n)) },
		"chown": func(p string) error { return unix.Lchown(p, n, n/2) },
		"touch": func(p string) error {
			when := unix.Timespec{Sec: int64(n) << 18, Nsec: int64(n)}
			return unix.UtimesNanoAt(unix.AT_FDCWD, p, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW)
		},
		"set " + name: func(p string) error {
			if info, err := os.Lstat(p); err == nil && name == capabilityXattr && !info.Mode().IsRegular() {
				return errors.New("only a program has a use for capabilities")
			}
			return unix.Lsetxattr(p, name, value, 0)
		},
		"remove " + name: func(p string) error { return unix.Lremovexattr(p, name) },
	}
	how := pick(w, "chmod", "chown", "touch", "set "+name, "set "+name, "remove "+name)
	w.do(how, path, calls[how])
}

func mkdir(path string) error { return unix.Mkdir(path, 0o755) }

func (w *workload) mkdir() { w.do("mkdir", w.place(), mkdir) }

func (w *workload) makeNode() {
	if target := fmt.Sprint("nowhere-", w.IntN(100)); w.IntN(2) == 0 {
		w.do("symlink", w.place(), func(p string) error { return unix.Symlink(target, p) })
	} else {
		kind := pick[uint32](w, unix.S_IFIFO, unix.S_IFSOCK)
		w.do("mknod", w.place(), func(p string) error { return unix.Mknod(p, kind|0o640, 0) })
	}
}

func (w *workload) link() {
	from, to := w.file(), w.place()
	w.logf("link %s %s: %v", from, to, w.rig.link(from, to))
}

// rename does not try to replace a directory that has files. When ext4 refuses that, it can change a time and report nothing.
func rename(from, to string) error {
	if dir, err := os.OpenFile(to, os.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0); err == nil {
		names, _ := dir.Readdirnames(1)
		if _ = dir.Close(); len(names) > 0 {
			return unix.ENOTEMPTY
		}
	}
	return unix.Rename(from, to)
}

func (w *workload) rename() { w.doWithTwo("rename", w.existing(), w.place(), rename) }
func (w *workload) remove() { w.do("remove", pick(w, w.file, w.file, w.subdir)(), os.RemoveAll) }

func (w *workload) exchange() {
	w.doWithTwo("exchange", w.existing(), w.existing(), func(a, b string) error {
		return unix.Renameat2(unix.AT_FDCWD, a, unix.AT_FDCWD, b, unix.RENAME_EXCHANGE)
	})
}

// replace gives a name a new file, often of another type.
func (w *workload) replace() {
	path := w.existing()
	w.do("remove", path, os.RemoveAll)
	if w.IntN(2) == 0 {
		w.do("mkdir", path, mkdir)
	} else {
		w.do("write", path, func(p string) error { return os.WriteFile(p, w.bytes(10), 0o600) })
	}
}

func (w *workload) rare() {
	switch path := w.subdir(); w.IntN(6) {
	case 0:
		w.logf("evict")
		w.kernel.evict()
	case 1:
		for range unix.PathMax/len(longName) + 1 {
			path += "/" + longName
			_ = at(w.guest.view, path, mkdir) // The last call is logged.
		}
		w.do("mkdir -p", path+"/a", mkdir)
	default: // A directory moves into its former child.
		parent, _ := treesync.Split(path)
		outside := w.place()
		w.doWithTwo("rename", path, outside, rename)
		w.doWithTwo("rename", cmp.Or(parent, w.subdir()), outside+"/"+w.name(), rename)
	}
}

// copyIn changes the host's side as `cp` does: it unpacks an archive, whose files replace what is there. It returns the path of a
// regular file in the archive, and its content.
func (w *workload) copyIn() (path string, content []byte) {
	w.survey(w.host)
	path = w.place()
	for w.IntN(3) == 0 {
		w.logf("the host makes the directory %s", path)
		w.check(at(w.host.view, path, func(p string) error {
			if info, err := os.Lstat(p); err == nil && info.IsDir() {
				return os.Chown(p, 3, 4)
			}
			return cmp.Or(os.RemoveAll(p), mkdir(p))
		}))
		path += "/" + w.name()
	}
	content, extra := w.bytes(w.size()), pick(w, "nothing", "nothing", "link", "symlink")
	w.logf("the host writes %d bytes to %s, and adds %s", len(content), path, extra)
	w.check(at(w.host.view, path, func(p string) error {
		err := cmp.Or(os.RemoveAll(p), os.WriteFile(p, content, 0o640), os.Chown(p, 5, 6),
			unix.UtimesNano(p, []unix.Timespec{{Sec: 1}, {Sec: int64(len(w.log))}}))
		switch extra {
		case "link":
			return cmp.Or(err, os.RemoveAll(p+"2"), os.Link(p, p+"2"))
		case "symlink":
			return cmp.Or(err, os.RemoveAll(p+"2"), os.Symlink("nowhere", p+"2"))
		}
		return err
	}))
	return path, content
}
