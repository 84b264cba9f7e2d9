//go:build e2e

package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// names are few, so that a new entry often takes the place of an earlier entry or of an entry that plant has made.
var names = []string{
	"a", "b", "c", "d", "e", "f", "g", "A", "with space", "new\nline", "not\xffUTF-8", "日本語", "-rf", `back\slash`,
	"...", "a,b:c", strings.Repeat("long", 63) + "est",
}

// scrambler makes random changes to a tree. The same seed and the same tree give the same changes.
type scrambler struct {
	*rand.Rand
	top string
}

func newScrambler(top string, seed int) scrambler {
	return scrambler{rand.New(rand.NewPCG(uint64(seed), 0)), top}
}

// plant makes the tree for an image: three levels of directories, with files and symbolic links in each.
func plant(dir string, depth int) error {
	s := newScrambler(dir, len(dir))
	err := os.Mkdir(dir, 0o755)
	for _, name := range names[:depth] {
		err = errors.Join(err, plant(dir+"/"+name, depth-1))
	}
	for _, path := range []string{dir + "/d", dir + "/e"} {
		err = errors.Join(err, os.WriteFile(path, s.data(), 0o644), s.chown(path), s.chmod(path), s.setTimes(path))
	}
	return errors.Join(err, s.setCapability(dir+"/e"), os.Symlink("d", dir+"/f"), s.setTimes(dir+"/f"), s.setTimes(dir))
}

func isFile(mode fs.FileMode) bool   { return mode.IsRegular() }
func isDir(mode fs.FileMode) bool    { return mode.IsDir() }
func notDir(mode fs.FileMode) bool   { return !mode.IsDir() }
func notLink(mode fs.FileMode) bool  { return mode&fs.ModeSymlink == 0 }
func hasXattr(mode fs.FileMode) bool { return mode.IsRegular() || mode.IsDir() }
func anyType(fs.FileMode) bool       { return true }

// operations each change an existing entry of a suitable type. Those without a type get a path that is free.
var operations = []struct {
	name   string
	weight int
	suits  func(fs.FileMode) bool
	run    func(s scrambler, path string) error
}{
	{"create", 8, nil, scrambler.create},
	{"mkdir", 4, nil, scrambler.mkdir},
	{"symlink", 2, nil, scrambler.symlink},
	{"mkfifo", 1, nil, scrambler.mkfifo},
	{"overwrite", 2, isFile, scrambler.create},
	{"append", 2, isFile, scrambler.append},
	{"patch", 2, isFile, scrambler.patch},
	{"patch and restore the time", 1, isFile, scrambler.patchQuietly},
	{"truncate", 2, isFile, func(s scrambler, path string) error { return os.Truncate(path, s.Int64N(20_000)) }},
	{"make sparse", 1, isFile, scrambler.makeSparse},
	{"write through a mapping", 2, isFile, scrambler.writeMapped},
	{"chmod", 3, notLink, scrambler.chmod},
	{"chown", 2, anyType, scrambler.chown},
	{"utimes", 3, anyType, scrambler.setTimes},
	{"change an xattr", 3, hasXattr, scrambler.changeXattr},
	{"set an ACL", 1, hasXattr, scrambler.setACL},
	{"set a capability", 2, isFile, scrambler.setCapability},
	{"link", 4, notDir, scrambler.link},
	{"rename", 3, notDir, scrambler.rename},
	{"rename a directory", 2, isDir, scrambler.rename},
	{"exchange", 2, anyType, scrambler.exchange},
	{"remove", 3, notDir, func(_ scrambler, path string) error { return os.Remove(path) }},
	{"recreate a directory", 2, isDir, scrambler.recreate},
	{"change the type", 2, anyType, scrambler.changeType},
}

func scramble(top string, seed, count int) error {
	s := newScrambler(top, seed)
	var lots []int
	for i, op := range operations {
		lots = append(lots, slices.Repeat([]int{i}, op.weight)...)
	}
	for step := range count {
		op := operations[lots[s.IntN(len(lots))]]
		path, err := s.pick(op.suits)
		if path != "" && err == nil {
			err = op.run(s, path)
		}
		if err != nil {
			return fmt.Errorf("seed %d, step %d, %s %q: %s", seed, step, op.name, path, err.Error())
		}
	}
	return nil
}

// pick returns an entry that suits, or with nil a free path. It returns "" if it finds none.
func (s scrambler) pick(suits func(fs.FileMode) bool) (string, error) {
	for range 10 {
		dir, entries, err := s.descend()
		if err != nil {
			return "", err
		}
		if suits == nil {
			name := names[s.IntN(len(names))]
			if !slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return e.Name() == name }) {
				return dir + "/" + name, nil
			}
		} else if entry := s.among(entries, suits); entry != "" {
			return dir + "/" + entry, nil
		}
	}
	return "", nil
}

// descend walks down to a random directory. It stops early enough that every path stays far below PATH_MAX.
func (s scrambler) descend() (dir string, entries []fs.DirEntry, err error) {
	for dir = s.top; ; {
		entries, err = os.ReadDir(dir)
		next := s.among(entries, isDir)
		if err != nil || next == "" || s.IntN(5) == 0 || len(dir)-len(s.top) > 300 {
			return dir, entries, err
		}
		dir += "/" + next
	}
}

func (s scrambler) among(entries []fs.DirEntry, suits func(fs.FileMode) bool) string {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e fs.DirEntry) bool { return !suits(e.Type()) })
	if len(entries) == 0 {
		return ""
	}
	return entries[s.IntN(len(entries))].Name()
}

// data is usually small, and sometimes empty or larger than a message of the write-back.
func (s scrambler) data() []byte {
	limits := []int{1, 100, 100, 100, 5000, 5000, 5000, 300_000}
	word := binary.LittleEndian.AppendUint64(nil, s.Uint64())[:7]
	return slices.Repeat(word, s.IntN(limits[s.IntN(len(limits))])/len(word))
}

func withFile(path string, flags int, use func(*os.File) error) error {
	file, err := os.OpenFile(path, flags, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(use(file), file.Close())
}

func (s scrambler) create(path string) error { return os.WriteFile(path, s.data(), 0o644) }
func (s scrambler) mkdir(path string) error  { return os.Mkdir(path, 0o755) }
func (s scrambler) mkfifo(path string) error { return unix.Mkfifo(path, 0o644) }

func (s scrambler) symlink(path string) error {
	return os.Symlink([]string{"", "../", "/missing/"}[s.IntN(3)]+names[s.IntN(len(names))], path)
}

func (s scrambler) append(path string) error {
	return withFile(path, os.O_WRONLY|os.O_APPEND, func(file *os.File) error {
		_, err := file.Write(append(s.data(), '\n'))
		return err
	})
}

func (s scrambler) writeAt(path string, offset int64) error {
	return withFile(path, os.O_WRONLY, func(file *os.File) error {
		_, err := file.WriteAt(binary.LittleEndian.AppendUint64(nil, s.Uint64()), offset)
		return err
	})
}

func (s scrambler) patch(path string) error { return s.writeAt(path, s.Int64N(100)) }

// patchQuietly changes the content and usually keeps the size, so a comparison of sizes and times does not notice it.
func (s scrambler) patchQuietly(path string) error {
	var st unix.Stat_t
	return errors.Join(unix.Lstat(path, &st), s.writeAt(path, 0), unix.UtimesNano(path, []unix.Timespec{st.Atim, st.Mtim}))
}

// makeSparse leaves a hole where there was data, a hole in the middle, and a hole at the end.
func (s scrambler) makeSparse(path string) error {
	return errors.Join(s.writeAt(path, 256<<10+s.Int64N(256<<10)), withFile(path, os.O_WRONLY, func(file *os.File) error {
		const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
		return errors.Join(unix.Fallocate(int(file.Fd()), punch, 0, 8192), file.Truncate(1<<20))
	}))
}

// writeMapped writes after the file is closed, so that no write call and no close of a descriptor follows the change.
func (s scrambler) writeMapped(path string) error {
	const size = 9000
	var memory []byte
	err := withFile(path, os.O_RDWR, func(file *os.File) (err error) {
		if err = file.Truncate(size); err == nil {
			memory, err = unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		}
		return err
	})
	if err != nil {
		return err
	}
	binary.LittleEndian.PutUint64(memory[s.IntN(size-8):], s.Uint64())
	return unix.Munmap(memory)
}

func (s scrambler) chmod(path string) error {
	modes := []uint32{0, 0o400, 0o600, 0o644, 0o755, 0o777, 0o1777, 0o2755, 0o4755, 0o6711}
	return unix.Chmod(path, modes[s.IntN(len(modes))])
}

func (s scrambler) chown(path string) error {
	ids := []int{0, 1, 1000, 65534, 100_000}
	return os.Lchown(path, ids[s.IntN(len(ids))], ids[s.IntN(len(ids))])
}

func (s scrambler) setTimes(path string) error {
	moment := unix.NsecToTimespec(1e9 + s.Int64N((oldTimes-2)*1e9))
	return unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{moment, moment}, unix.AT_SYMLINK_NOFOLLOW)
}

// changeXattr removes an attribute that is there, and otherwise sets it.
func (s scrambler) changeXattr(path string) error {
	name, value := "user."+names[s.IntN(2)], []string{"", "text", "\x00\xff\n"}[s.IntN(3)]
	if err := unix.Removexattr(path, name); err != unix.ENODATA {
		return err
	}
	return unix.Setxattr(path, name, []byte(value), 0)
}

func (s scrambler) setACL(path string) error {
	kind := "access"
	if info, err := os.Lstat(path); err == nil && info.IsDir() && s.IntN(2) == 0 {
		kind = "default"
	}
	return unix.Setxattr(path, "system.posix_acl_"+kind, acl(1+s.IntN(100)), 0)
}

func (s scrambler) setCapability(path string) error {
	const revision2, effective = 0x02000000, 1
	value, err := binary.Append(nil, binary.LittleEndian, [5]uint32{revision2 | effective, 1 << s.IntN(14)})
	return errors.Join(err, unix.Setxattr(path, "security.capability", value, 0))
}

func (s scrambler) link(path string) error {
	to, err := s.pick(nil)
	if to == "" {
		return err
	}
	return unix.Link(path, to)
}

func isWithin(path, dir string) bool { return strings.HasPrefix(path+"/", dir+"/") }

// rename moves an entry to a free path. A file sometimes replaces another entry instead.
func (s scrambler) rename(path string) error {
	var suits func(fs.FileMode) bool
	if info, err := os.Lstat(path); err == nil && !info.IsDir() && s.IntN(2) == 0 {
		suits = notDir
	}
	to, err := s.pick(suits)
	if to == "" || isWithin(to, path) {
		return err
	}
	return move(path, to)
}

func (s scrambler) exchange(path string) error {
	other, err := s.pick(anyType)
	if other == "" || isWithin(other, path) || isWithin(path, other) {
		return err
	}
	if err := unix.Renameat2(unix.AT_FDCWD, path, unix.AT_FDCWD, other, unix.RENAME_EXCHANGE); err != unix.EXDEV {
		return err
	}
	aside := filepath.Dir(path) + "/aside"
	return errors.Join(move(path, aside), move(other, path), move(aside, other))
}

// move renames an entry. Depending on its options, overlayfs refuses to rename a directory of the image with EXDEV. move then
// builds the same result entry by entry, as mv would.
func move(from, to string) error {
	if err := unix.Rename(from, to); err != unix.EXDEV {
		return err
	}
	var st unix.Stat_t
	entries, err := os.ReadDir(from)
	_, values, xattrErr := xattrs(from)
	if err := errors.Join(err, xattrErr, unix.Lstat(from, &st), os.Mkdir(to, 0o700)); err != nil {
		return err
	}
	inherited, _, err := xattrs(to)
	for _, name := range inherited {
		err = errors.Join(err, unix.Removexattr(to, name))
	}
	for _, entry := range entries {
		err = errors.Join(err, move(from+"/"+entry.Name(), to+"/"+entry.Name()))
	}
	for name, value := range values {
		err = errors.Join(err, unix.Setxattr(to, name, value, 0))
	}
	return errors.Join(err, os.Chown(to, int(st.Uid), int(st.Gid)), unix.Chmod(to, st.Mode&^unix.S_IFMT),
		unix.UtimesNano(to, []unix.Timespec{st.Atim, st.Mtim}), os.Remove(from))
}

// isLarge keeps the removal of whole trees from soon leaving nothing of the image.
func isLarge(path string) bool {
	count := 0
	_ = filepath.WalkDir(path, func(string, fs.DirEntry, error) error { count++; return nil }) // The function never fails.
	return count > 12
}

// recreate replaces a directory with a new one, in which the old entries must not show through.
func (s scrambler) recreate(path string) error {
	if isLarge(path) {
		return nil
	}
	return errors.Join(os.RemoveAll(path), s.mkdir(path), s.create(path+"/"+names[s.IntN(6)]))
}

func (s scrambler) changeType(path string) error {
	if isLarge(path) {
		return nil
	}
	makers := []func(string) error{s.create, s.mkdir, s.symlink, s.mkfifo}
	return errors.Join(os.RemoveAll(path), makers[s.IntN(len(makers))](path))
}
