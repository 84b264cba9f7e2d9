package fileserver

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxSearched bounds the directories of a bind in which repositories are looked for ahead of any request.
	maxSearched = 20_000
	maxGitFile  = 4 << 20
	// maxIncludes is git's own limit on their depth.
	maxIncludes = 10
)

var (
	// gitCode is what in a git directory is code, names code, or says where else to look. Git renames a lock file
	// over the file that it is for.
	gitCode = []string{"hooks", "config", "config.lock", "config.worktree", "config.worktree.lock", "commondir", "gitdir"}
	// gitLayouts are the sets of names that make git take any directory for a repository.
	gitLayouts = [][]string{{"HEAD", "objects", "refs"}, {"HEAD", "commondir"}}
)

// reading is a git directory, and the work tree that its relative paths are taken from, if there is one.
type reading struct{ dir, workTree spot }

// hasLayout reports whether a directory looks like a git directory, or would with one more name, given folded.
func hasLayout(dirFD int, dir, with string) bool {
	return slices.ContainsFunc(gitLayouts, func(names []string) bool {
		return !slices.ContainsFunc(names, func(name string) bool {
			return !strings.EqualFold(name, with) && !present(dirFD, dir+"/"+name)
		})
	})
}

func present(dirFD int, name string) bool {
	_, err := statAt(dirFD, name)
	return err == nil
}

func isRepository(dirFD int, dir string) bool {
	return present(dirFD, dir+"/.git") || present(dirFD, dir+"/HEAD") && hasLayout(dirFD, dir, "head")
}

// gitForbids reports whether a change to a name would make a repository, unmake one, or mislead the host's git in one.
func (g *guard) gitForbids(dir *node, dirFD int, s standing, c naming) bool {
	// The host's git would write through a link, and a directory could bring links with it.
	if g.closed[s.dir] || s.inGit && (c.arrives == unix.S_IFLNK || c.foreign) {
		return true
	}
	if dir.key.share.Root {
		return false
	}
	switch name := fold(c.name); name {
	case ".git", "git~1": // The second is its short name on FAT and NTFS.
		return true
	case "head", "objects", "refs", "commondir":
		if c.leaves {
			return g.gitDirs[s.dir]
		}
		return !g.gitDirs[s.dir] && hasLayout(dirFD, ".", name)
	}
	return false
}

// findRepositories searches the binds from the top down. A repository can name files outside itself, which a request
// may reach without passing through it.
func (g *guard) findRepositories() {
	for _, e := range g.fs.exports {
		if e.Root || !e.top.isDir() {
			continue
		}
		queue := []string{"."}
		for i := 0; i < len(queue); i++ {
			fd, err := openAt(e.top.fd, queue[i], unix.O_PATH, 0)
			if err != nil {
				continue
			}
			if isRepository(fd, ".") {
				g.repositories[e.hostSpot(queue[i])] = true
			}
			if !e.ReadOnly && len(queue) < maxSearched {
				entries, _ := g.fs.children(fd) // What is missed here is left to discover.
				for _, entry := range entries {
					if entry.Mode == unix.S_IFDIR && entry.Name != ".git" && len(queue) < maxSearched {
						queue = append(queue, path.Join(queue[i], entry.Name))
					}
				}
			}
			closeFD(fd)
		}
	}
}

// discover adds the repository at a directory that a request passes through, if there is a new one.
func (g *guard) discover(e *exported, rest string) {
	if !g.git || e.Root {
		return
	}
	if dir := e.hostSpot(rest); !g.repositories[dir] && isRepository(e.top.fd, rest) {
		g.repositories[dir] = true
		clear(g.steps) // They may be from before it was there.
		g.repository(dir)
	}
}

// repository protects the repository at a path on the host, or forgets it if the host has removed it.
func (g *guard) repository(dir spot) {
	g.budget = maxExplored
	found := false
	g.observe(dir, nameEvents).names[".git"] = true
	if dotGit := dir.join(".git"); g.step(dotGit).kind != 0 {
		found = true
		if at := g.hold(dotGit, share.Git, false); g.step(at).kind != unix.S_IFREG {
			g.gitDir(reading{at, dir})
		} else if target, ok := strings.CutPrefix(g.contents(dotGit), "gitdir: "); ok {
			g.gitDir(reading{dir.join(strings.TrimRight(target, "\r\n")), dir})
		}
	}
	if g.isGitDir(dir) {
		found = true
		g.gitDir(reading{dir: dir})
	}
	if !found && g.failure == nil {
		delete(g.repositories, dir)
	}
}

func (g *guard) isGitDir(dir spot) (is bool) {
	g.with(dir, func(fd int) error {
		is = hasLayout(fd, ".", "")
		return nil
	})
	return is
}

func (g *guard) gitDir(r reading) {
	if r.dir = g.hold(r.dir, share.Git, false); g.read[r] {
		return
	}
	g.read[r] = true
	if found := g.step(r.dir); found.kind == unix.S_IFDIR {
		g.gitDirs[found.inode] = true
	}
	for _, name := range gitCode {
		g.seal(r.dir.join(name), share.Git)
	}
	// That of a linked work tree says where the work tree is, and where the rest of the repository is.
	if dotGit := strings.TrimRight(g.contents(r.dir.join("gitdir")), "\r\n"); dotGit != "" && r.workTree == (spot{}) {
		g.gitDir(reading{r.dir, r.dir.join(path.Dir(dotGit))})
	}
	if common := strings.TrimRight(g.contents(r.dir.join("commondir")), "\r\n"); common != "" {
		g.gitDir(reading{r.dir.join(common), r.workTree})
	}
	g.followSettings(r)
	for _, name := range []string{"modules", "worktrees"} {
		if at := g.hold(r.dir.join(name), share.Git, true); g.step(at).kind == unix.S_IFDIR {
			g.gitDirsIn(at)
		}
	}
}

// gitDirsIn protects the git directories below dir, and keeps the guest from preparing one for the host to adopt.
func (g *guard) gitDirsIn(dir spot) {
	found := g.step(dir)
	if found.kind != unix.S_IFDIR || g.closed[found.inode] {
		return
	}
	g.closed[found.inode] = true
	for _, e := range g.entriesOf(dir) {
		if at := g.hold(dir.join(e.Name), share.Git, false); g.isGitDir(at) {
			g.gitDir(reading{dir: at})
		} else {
			g.gitDirsIn(at) // A submodule's name may have slashes.
		}
	}
}

// followSettings protects the hooks that a repository's settings name.
func (g *guard) followSettings(r reading) {
	settings := slices.Concat(g.settings(r.dir.join("config"), maxIncludes), g.settings(r.dir.join("config.worktree"), maxIncludes))
	// A hook runs in the work tree, or for a push in the git directory.
	bases := []spot{r.dir}
	if r.workTree != (spot{}) {
		bases = append(bases, r.workTree)
	}
	for _, s := range settings {
		if s.key == "core.worktree" {
			bases = append(bases, r.dir.join(s.value))
		}
	}
	for _, s := range settings {
		if s.key != "core.hookspath" && (s.key != "core.fsmonitor" || isBoolean(s.value)) {
			continue
		}
		for _, base := range bases {
			// Husky's hooks, in a directory named "_", run the scripts beside it.
			if at := g.seal(expand(base, s.value), share.Git); path.Base(at.path) == "_" {
				g.seal(at.parent(), share.Git)
			}
		}
	}
}

// settings protects a config file and those that it includes, whatever the condition, and returns what they set.
func (g *guard) settings(file spot, depth int) (all []setting) {
	for _, s := range parseGitConfig(g.contents(file)) {
		if s.key != "include.path" && s.key != "includeif.path" {
			all = append(all, s)
		} else if g.budget--; depth > 0 && g.budget > 0 {
			dir, _ := path.Split(file.path)
			all = append(all, g.settings(expand(file.at(dir), s.value), depth-1)...)
		}
	}
	return all
}

// homeOf returns the usual home that a path is in, if any. The host's git runs as a user whom the server does not know.
func homeOf(name string) string {
	if strings.HasPrefix(name, "/root/") {
		return "/root"
	}
	for _, homes := range []string{"/home/", "/var/home/", "/Users/"} {
		if rest, ok := strings.CutPrefix(name, homes); ok {
			if user, _, inside := strings.Cut(rest, "/"); inside && user != "" {
				return homes + user
			}
		}
	}
	return ""
}

func expand(base spot, name string) spot {
	if rest, ok := strings.CutPrefix(name, "~/"); ok {
		return base.at(path.Join("/", homeOf(base.path))).join(rest)
	}
	return base.join(name)
}

// contents protects a file and returns what is in it. A change to that outdates the survey.
func (g *guard) contents(file spot) (text string) {
	at := g.seal(file, share.Git)
	if g.step(at).kind != unix.S_IFREG {
		return ""
	}
	if e, rest := g.shareAt(at); rest == "." && !e.top.isDir() {
		g.observe(at, unix.IN_MODIFY)
	}
	g.observe(at.parent(), unix.IN_MODIFY)
	g.with(at, func(pathFD int) error {
		st, err := statFD(pathFD)
		if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
			return err
		}
		return g.fs.opened(pathFD, unix.O_RDONLY, func(fd int) error {
			buf := make([]byte, min(st.Size, maxGitFile))
			n, err := unix.Pread(fd, buf, 0)
			text = string(buf[:max(n, 0)])
			return err
		})
	})
	return text
}
