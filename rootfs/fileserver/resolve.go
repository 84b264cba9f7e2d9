package fileserver

import (
	"path"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
	"golang.org/x/text/unicode/norm"
)

// maxHops is the kernel's limit on the links in one path.
const maxHops = 40

// inode is a file on the host, through whichever share it is reached.
type inode struct{ device, number uint64 }

func inodeOf(st *unix.Statx_t) inode { return inode{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino} }

func (n *node) inode() inode { return inode{n.key.device, n.key.inode} }

// spot is an absolute path, in the container or on the host. A link can mean one thing in each.
type spot struct {
	path   string
	onHost bool
	// container is whose path it is, unless it is the host's.
	container string
	// via is the share in which a path on the host is looked for first. Shares that overlapped differ once the host
	// has replaced the source of one.
	via *exported
}

// hostSpot returns the host's path for a place in a share.
func (e *exported) hostSpot(rest string) spot {
	return spot{path: path.Join(e.realSource, rest), onHost: true, via: e}
}

// spot returns a path in the container that has the share.
func (e *exported) spot(path string) spot { return spot{path: path, container: e.Container} }

func (s spot) at(path string) spot {
	s.path = path
	return s
}

// join leaves ".." alone, since what it means depends on the links before it.
func (s spot) join(name string) spot {
	if path.IsAbs(name) {
		return s.at(name)
	}
	return s.at(strings.TrimSuffix(s.path, "/") + "/" + name)
}

func (s spot) parent() spot { return s.at(path.Dir(s.path)) }

// below returns the part of a clean path that is inside dir, which is "." for dir itself.
func below(name, dir string) (string, bool) {
	if name == dir {
		return ".", true
	}
	return strings.CutPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// step is what lies at a path whose directories are not links.
type step struct {
	inode
	kind   uint16 // 0 if it is missing, or in no share
	target string // of a link
}

// walker finds paths among the shares. It reads links, and opens nothing through them.
type walker struct {
	fs    *filesystem
	only  *exported // if set, the other shares are not seen
	steps map[spot]step
	// failure is set if something could not be looked at, and may be there all the same.
	failure error
}

// shareAt returns the share that has s, and the path in it: in the container the innermost, and on the host the outermost.
func (w *walker) shareAt(s spot) (found *exported, rest string) {
	longest := 0
	for _, e := range w.fs.exports {
		switch {
		case w.only != nil && e != w.only, !s.onHost && (e.Common || e.Container != s.container):
		case !s.onHost:
			for _, top := range []string{e.Target, e.realTarget} {
				if inside, ok := below(s.path, top); ok && len(top) >= longest {
					found, rest, longest = e, inside, len(top)
				}
			}
		case !e.Root:
			inside, ok := below(s.path, e.realSource)
			if ok && e == s.via {
				return e, inside
			}
			if ok && (found == nil || len(e.realSource) < len(found.realSource)) {
				found, rest = e, inside
			}
		}
	}
	return found, rest
}

// with runs use on an O_PATH descriptor of s, if there is such a file.
func (w *walker) with(s spot, use func(fd int) error) {
	e, rest := w.shareAt(s)
	if e == nil {
		return
	}
	if rest == "." {
		w.note(use(e.top.fd))
		return
	}
	fd, err := openAt(e.top.fd, rest, unix.O_PATH, 0)
	if err == nil {
		defer closeFD(fd)
		err = use(fd)
	}
	w.note(err)
}

// note keeps an error, unless it says that the guest could not reach a file there either.
func (w *walker) note(err error) {
	switch err {
	case nil, unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG, unix.EACCES, unix.EPERM:
	default:
		w.failure = err
	}
}

func (w *walker) step(s spot) step {
	found, ok := w.steps[s]
	if ok {
		return found
	}
	w.with(s, func(fd int) error {
		st, err := statFD(fd)
		if err != nil {
			return err
		}
		if found = (step{inode: inodeOf(st), kind: st.Mode & unix.S_IFMT}); found.kind == unix.S_IFLNK {
			found.target, err = readlink(fd, "")
		}
		return err
	})
	// The host's links outside the shares are out of sight, but the shim has said where each source leads.
	for _, e := range w.fs.exports {
		if s.onHost && found.kind == 0 && s.path == e.Source && e.Source != e.realSource {
			found.target = e.realSource
		}
	}
	w.steps[s] = found
	return found
}

// resolve returns where s leads. It takes what is missing for a directory. Before it looks at a name, it calls visit
// with the path so far and the part that remains.
func (w *walker) resolve(s spot, visit func(at spot, rest string)) spot {
	at, rest := s.at("/"), s.path
	// A bind stays where it is mounted, whatever the guest does to the directories above it.
	if e, inside := w.shareAt(s); e != nil && !s.onHost {
		at.path, rest = e.realTarget, inside
	}
	for hops := 0; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		rest = strings.TrimLeft(rest, "/")
		switch name {
		case "", ".":
			continue
		case "..":
			at = at.parent()
			continue
		}
		next := at.join(name)
		if visit != nil {
			visit(next, rest)
		}
		target := w.step(next).target
		if target == "" {
			at = next
			continue
		}
		if hops == maxHops {
			return next
		}
		if path.IsAbs(target) {
			at.path = "/"
		}
		rest, hops = target+"/"+rest, hops+1
	}
	return at
}

func readlink(dirFD int, name string) (string, error) {
	var buf [unix.PathMax]byte
	n, err := unix.Readlinkat(dirFD, name, buf[:])
	return string(buf[:max(n, 0)]), err
}

// ligatures are the letters that fold to several ASCII ones.
var ligatures = strings.NewReplacer("ß", "ss", "ﬀ", "ff", "ﬁ", "fi", "ﬂ", "fl", "ﬃ", "ffi", "ﬄ", "ffl", "ﬅ", "st", "ﬆ", "st")

// fold is the same for names that some filesystem takes for one. Whether this one does cannot be asked of a network
// filesystem, so it is assumed.
func fold(name string) string {
	return strings.TrimRight(ligatures.Replace(strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII && unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, norm.NFC.String(name))), ". ")
}
