package fileserver

import (
	"path"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"
	"golang.org/x/text/unicode/norm"
)

// maxHops is the kernel's limit on the symbolic links in one path.
const maxHops = 40

// inode is a file on the host, through whichever share it is reached.
type inode struct{ device, number uint64 }

func inodeOf(st *unix.Statx_t) inode { return inode{unix.Mkdev(st.Dev_major, st.Dev_minor), st.Ino} }

func (n *node) inode() inode { return inode{n.key.device, n.key.inode} }

// scopedPath is an absolute path in a container or on the host. A symbolic link can lead to different files in each.
type scopedPath struct {
	path   string
	onHost bool
	// container is the container that the path belongs to, unless onHost is set.
	container string
	// via is the share in which a host path is looked up first. Overlapping shares diverge if the host replaces a source.
	via *servedShare
}

// hostPath returns the host path for a path in the share.
func (e *servedShare) hostPath(rest string) scopedPath {
	return scopedPath{path: path.Join(e.realSource, rest), onHost: true, via: e}
}

// containerPath scopes a path to the container that mounts the share.
func (e *servedShare) containerPath(path string) scopedPath {
	return scopedPath{path: path, container: e.Container}
}

func (s scopedPath) withPath(path string) scopedPath {
	s.path = path
	return s
}

// join does not clean "..", because its meaning depends on the symbolic links before it.
func (s scopedPath) join(name string) scopedPath {
	if path.IsAbs(name) {
		return s.withPath(name)
	}
	return s.withPath(strings.TrimSuffix(s.path, "/") + "/" + name)
}

func (s scopedPath) parent() scopedPath { return s.withPath(path.Dir(s.path)) }

// below returns the part of a clean path that is inside dir, which is "." for dir itself.
func below(name, dir string) (string, bool) {
	if name == dir {
		return ".", true
	}
	return strings.CutPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// pathInfo describes the file at a path that has no symbolic link among its directories.
type pathInfo struct {
	inode
	kind   uint16 // 0 if the file is missing, or outside every share
	target string // the target of a symbolic link
}

// resolver resolves paths across the shares. It reads symbolic links, but never opens a file through a link.
type resolver struct {
	fs    *filesystem
	only  *servedShare // if set, all other shares are ignored
	infos map[scopedPath]pathInfo
	// failure is set if a file could not be examined, and so may exist although it seems missing.
	failure error
}

// shareAt returns the innermost share that contains a container path, or the outermost for a host path, and the path in it.
func (r *resolver) shareAt(s scopedPath) (found *servedShare, rest string) {
	longest := 0
	for _, e := range r.fs.exports {
		switch {
		case r.only != nil && e != r.only, !s.onHost && (e.Common || e.Container != s.container):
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

func (r *resolver) shareOf(s scopedPath) *servedShare {
	e, _ := r.shareAt(s)
	return e
}

// with calls use with an O_PATH descriptor of s, if the file exists.
func (r *resolver) with(s scopedPath, use func(fd int) error) {
	e, rest := r.shareAt(s)
	if e == nil {
		return
	}
	if rest == "." {
		r.noteError(use(e.top.fd))
		return
	}
	fd, err := openAt(e.top.fd, rest, unix.O_PATH, 0)
	if err == nil {
		defer closeFD(fd)
		err = use(fd)
	}
	r.noteError(err)
}

// noteError records an error in failure, unless it means that the guest could not reach the file either.
func (r *resolver) noteError(err error) {
	switch err {
	case nil, unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.ENAMETOOLONG, unix.EACCES, unix.EPERM:
	default:
		r.failure = err
	}
}

func (r *resolver) info(s scopedPath) pathInfo {
	found, ok := r.infos[s]
	if ok {
		return found
	}
	r.with(s, func(fd int) error {
		st, err := statFD(fd)
		if err != nil {
			return err
		}
		found = (pathInfo{inode: inodeOf(st), kind: st.Mode & unix.S_IFMT})
		if found.kind == unix.S_IFLNK {
			found.target, err = readlink(fd, "")
		}
		return err
	})
	// The server cannot read host links outside the shares, but the shim has sent the resolved path of each source.
	for _, e := range r.fs.exports {
		if s.onHost && found.kind == 0 && s.path == e.Source && e.Source != e.realSource {
			found.target = e.realSource
		}
	}
	r.infos[s] = found
	return found
}

// resolve returns where s leads, treating missing names as directories. Before it examines each name, it calls visit with the
// path so far and the remainder.
func (r *resolver) resolve(s scopedPath, visit func(at scopedPath, rest string)) scopedPath {
	at, rest := s.withPath("/"), s.path
	// A bind mount stays where it is, whatever the guest does to the directories above it.
	if e, inside := r.shareAt(s); e != nil && !s.onHost {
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
		target := r.info(next).target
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

// ligatures replaces the letters that fold to several ASCII letters.
var ligatures = strings.NewReplacer("ß", "ss", "ﬀ", "ff", "ﬁ", "fi", "ﬂ", "fl", "ﬃ", "ffi", "ﬄ", "ffl", "ﬅ", "st", "ﬆ", "st")

// fold maps names that some filesystem treats as equal to one string. Callers always assume such a filesystem, because a network
// filesystem cannot be asked how it compares names.
func fold(name string) string {
	return strings.TrimRight(ligatures.Replace(strings.Map(func(r rune) rune {
		if r > unicode.MaxASCII && unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point) {
			return -1
		}
		return unicode.ToLower(unicode.ToUpper(r))
	}, norm.NFC.String(name))), ". ")
}
