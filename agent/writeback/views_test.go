package writeback

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// at calls do with a short path that leads to a path below top, however long that is.
func at(top, path string, do func(short string) error) error {
	topFD, err := unix.Open(top, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer treesync.Close(topFD)
	parent, name := treesync.Split(path)
	dir, err := treesync.OpenDir(topFD, parent)
	if err != nil {
		return err
	}
	defer treesync.Close(dir)
	return do(descriptors.Path(dir) + "/" + cmp.Or(name, "."))
}

func atBoth(top, a, b string, do func(shortA, shortB string) error) error {
	return at(top, a, func(shortA string) error { return at(top, b, func(shortB string) error { return do(shortA, shortB) }) })
}

// walk visits the top of a tree and all that is below it, in order. It does not follow symbolic links.
func walk(short, path string, visit func(short, path string, st *unix.Stat_t) error) error {
	var st unix.Stat_t
	if err := unix.Lstat(short, &st); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	if err := visit(short, path, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFDIR {
		return err
	}
	dir, err := os.OpenFile(short, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer dir.Close() //nolint:errcheck // It was only read.
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	for _, name := range names {
		err = cmp.Or(err, walk(descriptors.Path(int(dir.Fd()))+"/"+name, treesync.Join(path, name), visit))
	}
	return err
}

// describe returns all that a user can see of each file, by path. It shares no code with the sender.
func (r *rig) describe(s side) map[string]string {
	r.Helper()
	// An overlay's own inode numbers do not always tell hard links.
	inodes, names := map[string]uint64{}, map[uint64][]string{}
	r.check(walk(s.upper, "", func(_, path string, st *unix.Stat_t) error {
		if st.Mode&unix.S_IFMT != unix.S_IFCHR {
			inodes[path], names[st.Ino] = st.Ino, append(names[st.Ino], path)
		}
		return nil
	}))
	files := map[string]string{}
	r.check(walk(s.view, "", func(short, path string, st *unix.Stat_t) error {
		if r.isVolume && s == r.guest && st.Mode&unix.S_IFMT != unix.S_IFDIR {
			st.Mode &^= unix.S_ISUID | unix.S_ISGID
		}
		text := fmt.Sprintf("mode %o, owner %d:%d, time %d.%09d", st.Mode, st.Uid, st.Gid, st.Mtim.Sec, st.Mtim.Nsec)
		if group := names[inodes[path]]; len(group) > 1 && !r.ignoreLinks {
			text += fmt.Sprint(", names ", group)
		}
		for _, name := range xattrNames {
			value := make([]byte, 256)
			if n, err := unix.Lgetxattr(short, name, value); err == nil && (name != capabilityXattr || !r.isVolume || s == r.host) {
				text += fmt.Sprintf(", %s %x", name, value[:n])
			}
		}
		content, err := contentOf(short, st)
		files[path] = text + content
		return err
	}))
	return files
}

func contentOf(short string, st *unix.Stat_t) (string, error) {
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		content, err := os.ReadFile(short)
		return fmt.Sprintf(", %d bytes with the CRC %x", len(content), crc32.ChecksumIEEE(content)), err
	case unix.S_IFLNK:
		target, err := os.Readlink(short)
		return ", target " + target, err
	}
	return "", nil
}

var longNames = regexp.MustCompile(`(/?L{200,})+`)

func shorten(text string) string {
	return longNames.ReplaceAllStringFunc(text, func(s string) string { return fmt.Sprintf("/L*%d", len(s)/len(longName)) })
}

func (r *rig) checkSame() {
	r.Helper()
	var guest, host map[string]string
	r.betweenRounds(func() { guest, host = r.describe(r.guest), r.describe(r.host) })
	r.checkEqual("the guest", guest, "the host", host)
}

func (r *rig) checkEqual(first string, a map[string]string, second string, b map[string]string) {
	r.Helper()
	all := maps.Clone(a)
	maps.Copy(all, b)
	var differences []string
	for _, path := range slices.Sorted(maps.Keys(all)) {
		if a[path] != b[path] && len(differences) < 5 {
			differences = append(differences, fmt.Sprintf("/%s\n  %s\n  %s", path, a[path], b[path]))
		}
	}
	if len(differences) > 0 {
		r.Fatalf("%s and %s differ:\n%s", first, second, shorten(strings.Join(differences, "\n")))
	}
}
