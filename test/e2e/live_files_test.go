//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"
)

// rootOf returns the host's path to a container's root.
func (t *task) rootOf() string { return proc(int(t.Pid()), "root") }

func TestLiveOpenFileOutlivesItsName(t *testing.T) {
	likeRuncOn(t, onlyShared, func(r *rig) {
		f := r.folder()
		c := f.mounted()
		u := c.user()
		u.does("open turn turn rw")
		for inside, outside := range map[string]string{"/w": f.dir, "/root": c.rootOf() + "/root"} {
			r.write(outside+"/replaced", "old")
			r.write(outside+"/removed", "gone")
			u.does("flock turn w; flock turn u; open f " + inside + "/replaced r; open g " + inside + "/removed rw")
			r.check(os.Rename(r.write(outside+"/draft", "new"), outside+"/replaced"))
			r.check(os.Remove(outside + "/removed"))
			u.does(`flock turn w; flock turn u; read f -> "old"; write g 4 !; read g -> "gone!"; open f ` + inside + `/replaced r; read f -> "new"`)
		}
	})
}

func TestLongLiveOpenFileOutlivesTheServersCache(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	f := r.folder()
	for i := range 17_000 {
		r.write(fmt.Sprint(f.dir, "/many/", i), "x")
	}
	r.write(f.dir+"/file", "old")
	u := f.mounted().user()
	u.does("open f file r; open-all many")
	r.check(os.Rename(r.write(f.dir+"/draft", "new"), f.dir+"/file"))
	u.does(`open turn turn rw; flock turn w; read f -> "old"`)
}

func TestLiveAccessListsAreEnforced(t *testing.T) {
	likeRuncOn(t, onlyShared, func(r *rig) {
		f := r.folder()
		r.check(os.Chmod(f.dir, 0o755))
		f.onHost().does("mkdir host; grant host access 33")
		r.check(os.Chown(f.dir+"/host", 0, 50))
		c := f.mounted()
		root, granted, inGroup := c.user(), c.user(), c.user()
		granted.does("become 33 33; open f host/file rw")
		inGroup.does("become 34 50; open f host/other rw -> EACCES")

		for inside, outside := range map[string]string{"/w": f.dir, "/home": c.rootOf() + "/home"} {
			dir := inside + "/guest"
			c.sh("mkdir -m 2750 " + dir + "; chgrp 50 " + dir)
			granted.does("open d " + dir + " r -> EACCES")
			root.does("grant " + dir + " access 33; grant " + dir + " default 33; open f " + dir + "/inherits rw; open f " + inside + "/plain rw")
			granted.does("open f " + dir + "/inherits rw; mkdir " + dir + "/own; open f " + inside + "/plain rw -> EACCES")
			inGroup.does("open d " + dir + " r -> EACCES")
			// The default ACL replaces the umask.
			r.equal("the modes", r.must("stat", "-c", "%a", outside+"/guest", outside+"/guest/inherits", outside+"/guest/own", outside+"/plain"), "2770\n660\n2770\n644")
			r.check(unix.Removexattr(outside+"/guest/inherits", "system.posix_acl_access"))
			root.does("open turn /w r; flock turn w; close turn")
			granted.does("open f " + dir + "/inherits rw -> EACCES")
		}
	})
}

func TestLiveStatxReportsWhatTheHostDoes(t *testing.T) {
	likeRuncOn(t, onlyShared, func(r *rig) {
		// The usual temporary directory is a tmpfs, which fills in fewer statx fields.
		dir, err := os.MkdirTemp("/var/lib/containerd", "statx")
		r.check(err)
		r.Cleanup(func() { r.check(os.RemoveAll(dir)) })
		f := folder{r, dir}
		r.write(dir+"/sub/file", "text")
		r.must("chattr", "+d", r.write(dir+"/no-dump", ""))
		c := f.mounted()
		guest, host := c.user(), f.onHost()
		guest.does("open f made rw; open f /root/made rw")
		for _, name := range []string{"sub", "sub/file", "no-dump", "made"} {
			r.equal("the statx of "+name, guest.ask("statx", name), host.ask("statx", name))
		}
		r.contains("the statx of a file in the root", guest.ask("statx /root/made"), host.ask("statx", c.rootOf()+"/root/made"))
		r.equal("what a walk of the root's own device finds in the bind", c.sh("find / -xdev -path /bin -prune -o -path '/w/*' -print"), "")
		r.contains("what the host reports", host.ask("statx no-dump"), "mask 2fff", "attributes 40 ")
	})
}

func TestLiveWatcherHearsOfOthersChanges(t *testing.T) {
	likeRuncOn(t, onlyShared, func(r *rig) {
		f := r.folder()
		r.write(f.dir+"/src/page", "old")
		r.write(f.dir+"/alone/config", "old")
		single := r.write(r.TempDir()+"/single", "old")
		c := f.mounted(bind(single, "/single"), oci.WithReadonlyPaths(nil))
		u, host := c.user(), f.onHost()
		u.does(`watch src; watch alone/config; watch /single; watch /home; open page src/page r; read page -> "old"`)
		if r.runtime == agentvm {
			c.sh("echo 2 >/proc/sys/vm/drop_caches") // A watch does not keep its file's directory in the cache.
		}

		host.does("open f src/page rw; write f 0 new; close f")
		u.does(`events 2 -> modify:src/page close:src/page; read page -> "new"`)
		host.does("mkdir src/dir; open f src/draft rw; write f 0 next; close f; rename src/draft src/page")
		u.does(`events 6 -> mkdir:src/dir create:src/draft modify:src/draft close:src/draft from:src/draft =to:src/page`)
		u.does(`open f src/page r; read f -> "next"; close f`)
		r.check(os.Chmod(f.dir+"/src/page", 0o600))
		u.does("events 1 -> attrib:src/page")
		r.check(os.Remove(f.dir + "/src/page"))
		u.does("events 1 -> delete:src/page; open f src/page r -> ENOENT")

		// The guest's changes must be reported once, and not echoed by the host.
		u.does("open f src/own rw; write f 0 x; lock f w 0 1; close f; rename src/own src/moved")
		u.does("events 5 -> create:src/own modify:src/own close:src/own from:src/own =to:src/moved")

		host.does("open f " + single + " rw; write f 0 new; close f; mkdir " + c.rootOf() + "/home/copied")
		u.does("events 3 -> modify:/single close:/single mkdir:/home/copied")
		r.check(os.Rename(r.write(f.dir+"/draft", "new"), f.dir+"/alone/config"))
		u.does("events 3 -> attrib:alone/config gone:alone/config ignored:alone/config")
	})
}
