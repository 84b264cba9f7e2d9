package fileserver

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// maxSearched bounds how many directories of a bind mount are searched for repositories before the first request.
	maxSearched = 20_000
	maxGitFile  = 4 << 20
	// maxIncludes is git's limit on the depth of includes.
	maxIncludes = 10
)

var (
	// gitCode lists the entries of a git directory that contain code, name code, or point to another directory. The lock files
	// are included because git renames them over the real files.
	gitCode = []string{"hooks", "config", "config.lock", "config.worktree", "config.worktree.lock", "commondir", "gitdir"}
	// gitLayouts are the sets of names that make git treat any directory as a repository.
	gitLayouts = [][]string{{"HEAD", "objects", "refs"}, {"HEAD", "commondir"}}
)

// gitLocation is a git directory and its work tree, if any. Relative paths in the config start from the work tree.
type gitLocation struct{ dir, workTree scopedPath }

// hasLayout reports whether dir looks like a git directory, or would once the folded name with is added.
func hasLayout(dirFD int, dir, with string) bool {
	return slices.ContainsFunc(gitLayouts, func(names []string) bool {
		return !slices.ContainsFunc(names, func(name string) bool {
			return !strings.EqualFold(name, with) && !present(dirFD, dir+"/"+name)
		})
	})
}

func present(dirFD int, name string) bool { return statOrNil(dirFD, name) != nil }

func isRepository(dirFD int, dir string) bool {
	return present(dirFD, dir+"/.git") || present(dirFD, dir+"/HEAD") && hasLayout(dirFD, dir, "head")
}

// gitForbids reports whether a name change would create a repository, destroy a repository, or mislead the host's git.
func (g *guard) gitForbids(dir *node, dirFD int, s dirProtection, c nameChange) bool {
	// The host's git would write through a symbolic link, and a directory that is moved in could contain such links.
	if g.frozenDirs[s.dir] || s.inGit && (c.newKind == unix.S_IFLNK || c.fromOutsideGit) {
		return true
	}
	if dir.key.share.Root {
		return false
	}
	switch name := fold(c.name); name {
	case ".git", "git~1": // "git~1" is the short name of ".git" on FAT and NTFS.
		return true
	case "head", "objects", "refs", "commondir":
		if c.removes {
			return g.gitDirs[s.dir]
		}
		return !g.gitDirs[s.dir] && hasLayout(dirFD, ".", name)
	}
	return false
}

// findRepositories searches the bind mounts breadth first. It cannot wait for discover, because a repository can name files
// outside itself, which a request may reach without passing through the repository.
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
				g.repositories[e.hostPath(queue[i])] = true
			}
			if !e.ReadOnly && len(queue) < maxSearched {
				entries, _ := g.fs.children(fd) // discover finds the repositories that are missed here.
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

// discover protects the repository at a directory that a request passes through, if the repository is new.
func (g *guard) discover(e *servedShare, rest string) {
	if !g.git || e.Root {
		return
	}
	if dir := e.hostPath(rest); !g.repositories[dir] && isRepository(e.top.fd, rest) {
		g.repositories[dir] = true
		clear(g.infos) // The cached results may predate the repository.
		g.protectRepository(dir)
		// The repository may have sealed the whole share, whose top this request has already passed.
		if rule := g.sealed[e.top.inode()]; rule != "" {
			g.seal(dir, rule)
		}
	}
}

// protectRepository protects the repository at a host path, or forgets it if the host has removed it.
func (g *guard) protectRepository(dir scopedPath) {
	g.budget = maxExplored
	found := false
	g.observe(dir, nameEvents).names[".git"] = true
	if dotGit := dir.join(".git"); g.info(dotGit).kind != 0 {
		found = true
		if at := g.pinPath(dotGit, share.Git, false); g.info(at).kind != unix.S_IFREG {
			g.protectGitDir(gitLocation{at, dir})
		} else if target, ok := strings.CutPrefix(g.readProtected(dotGit), "gitdir: "); ok {
			g.protectGitDir(gitLocation{dir.join(strings.TrimRight(target, "\r\n")), dir})
		}
	}
	if g.isGitDir(dir) {
		found = true
		g.protectGitDir(gitLocation{dir: dir})
	}
	if !found && g.failure == nil {
		delete(g.repositories, dir)
	}
}

func (g *guard) isGitDir(dir scopedPath) (is bool) {
	g.with(dir, func(fd int) error {
		is = hasLayout(fd, ".", "")
		return nil
	})
	return is
}

func (g *guard) protectGitDir(r gitLocation) {
	r.dir = g.pinPath(r.dir, share.Git, false)
	if g.visitedGitDirs[r] {
		return
	}
	g.visitedGitDirs[r] = true
	if found := g.info(r.dir); found.kind == unix.S_IFDIR {
		g.gitDirs[found.inode] = true
	}
	for _, name := range gitCode {
		g.seal(r.dir.join(name), share.Git)
	}
	// The git directory of a linked work tree points to the work tree, and to the rest of the repository.
	if dotGit := strings.TrimRight(g.readProtected(r.dir.join("gitdir")), "\r\n"); dotGit != "" && r.workTree == (scopedPath{}) {
		g.protectGitDir(gitLocation{r.dir, r.dir.join(path.Dir(dotGit))})
	}
	if common := strings.TrimRight(g.readProtected(r.dir.join("commondir")), "\r\n"); common != "" {
		g.protectGitDir(gitLocation{r.dir.join(common), r.workTree})
	}
	g.protectHooks(r)
	for _, name := range []string{"modules", "worktrees"} {
		if at := g.pinPath(r.dir.join(name), share.Git, true); g.info(at).kind == unix.S_IFDIR {
			g.protectGitDirsIn(at)
		}
	}
}

// protectGitDirsIn protects the git directories below dir, and keeps the guest from planting a git directory there.
func (g *guard) protectGitDirsIn(dir scopedPath) {
	found := g.info(dir)
	if found.kind != unix.S_IFDIR || g.frozenDirs[found.inode] {
		return
	}
	g.frozenDirs[found.inode] = true
	for _, e := range g.watchEntries(dir) {
		if at := g.pinPath(dir.join(e.Name), share.Git, false); g.isGitDir(at) {
			g.protectGitDir(gitLocation{dir: at})
		} else {
			g.protectGitDirsIn(at) // A submodule's name may contain slashes.
		}
	}
}

// protectHooks protects the hooks that a repository's config names.
func (g *guard) protectHooks(r gitLocation) {
	settings := slices.Concat(g.readConfig(r.dir.join("config"), maxIncludes), g.readConfig(r.dir.join("config.worktree"), maxIncludes))
	// A hook runs in the work tree, or for a push in the git directory.
	bases := []scopedPath{r.dir}
	if r.workTree != (scopedPath{}) {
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
			if at := g.seal(g.expandHome(base, s.value), share.Git); path.Base(at.path) == "_" {
				g.seal(at.parent(), share.Git)
			}
		}
	}
}

// readConfig protects a config file and the files that it includes, under any condition, and returns their settings.
func (g *guard) readConfig(file scopedPath, depth int) (all []setting) {
	for _, s := range parseGitConfig(g.readProtected(file)) {
		if s.key != "include.path" && s.key != "includeif.path" {
			all = append(all, s)
			continue
		}
		g.budget--
		if g.budget <= 0 {
			g.sealBindMounts(file.path + " has an include beyond the search limit")
		} else if depth > 0 {
			dir, _ := path.Split(file.path)
			all = append(all, g.readConfig(g.expandHome(file.withPath(dir), s.value), depth-1)...)
		}
	}
	return all
}

// homeOf guesses the home directory that contains a path, because the server does not know who runs the host's git.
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

// expandHome resolves a path from a config. The confined server has no user database, so ~user could lead anywhere.
func (g *guard) expandHome(base scopedPath, name string) scopedPath {
	if rest, ok := strings.CutPrefix(name, "~/"); ok {
		return base.withPath(path.Join("/", homeOf(base.path))).join(rest)
	}
	if strings.HasPrefix(name, "~") {
		g.sealBindMounts("cannot resolve " + name + " from " + base.path)
	}
	return base.join(name)
}

// sealBindMounts protects every bind mount whole, because a config may name code in any of them and the guard cannot tell where.
// The reason becomes part of the rule in the audit log.
func (g *guard) sealBindMounts(reason string) {
	const maxReason = 512
	for _, e := range g.fs.exports {
		if top := e.hostPath("."); !e.Root && !e.ReadOnly && g.sealed[e.top.inode()] == "" {
			g.seal(top, share.Git+": "+reason[:min(len(reason), maxReason)])
		}
	}
}

// readProtected protects a file and returns its contents. A later change to the file makes the guard stale.
func (g *guard) readProtected(file scopedPath) (text string) {
	at := g.seal(file, share.Git)
	if g.info(at).kind != unix.S_IFREG {
		return ""
	}
	if e, rest := g.shareAt(at); rest == "." && !e.top.isDir() {
		g.observe(at, unix.IN_MODIFY)
	}
	g.observe(at.parent(), unix.IN_MODIFY)
	g.with(at, func(pathFD int) error {
		st, err := statFD(pathFD)
		if err != nil || !isRegular(st) {
			return err
		}
		if st.Size > maxGitFile {
			g.sealBindMounts(at.path + " is over 4 MiB")
		}
		return g.fs.withOpenFile(pathFD, unix.O_RDONLY, func(fd int) error {
			buf := make([]byte, min(st.Size, maxGitFile))
			n, err := unix.Pread(fd, buf, 0)
			text = string(buf[:max(n, 0)])
			return err
		})
	})
	return text
}
