//go:build e2e

package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/agentvm/agentvm/test/fixtures"
)

// Only a guest can write and read the disk formats, so their samples are checked here and not in the unit tests.

const (
	leaveMarks = "mkdir dir; echo kept >dir/note; ln -s dir/note link; chown 12:34 dir/note; chmod 640 dir/note"
	readMarks  = "cat link; stat -c '%u:%g %a' dir/note"
	marks      = "kept\n12:34 640"
)

func TestStoredVolume(t *testing.T) {
	const volumes = stateDir + "/volumes/_/"
	fixtures.Keep(t, "volume", func(t *testing.T, dir string) {
		r := onAgentvm(t)
		name := r.volume("16Mi")
		r.must(r.ctrRun([]string{annotation("volumes", name+":/data")}, "sh", "-ec", "cd /data; "+leaveMarks)...)
		r.must("cp", "-aT", volumes+name, dir)
	}, func(t *testing.T, dir string) {
		r, name := onAgentvm(t), newID()
		r.undo("agentvm", "volume", "rm", name)
		r.must("cp", "-aT", dir, volumes+name)
		r.equal("the files", r.must(r.ctrRun([]string{annotation("volumes", name+":/data")}, "sh", "-ec", "cd /data; "+readMarks)...), marks)
	})
}

// snapshotDir returns the overlayfs snapshotter's directory for a container, which contains its writable layer and its disk.
func (r *rig) snapshotDir(c containerd.Container) string {
	mounts, err := client.SnapshotService("overlayfs").Mounts(r.ctx, c.ID())
	r.check(err)
	for _, option := range mounts[0].Options {
		if upper, ok := strings.CutPrefix(option, "upperdir="); ok {
			return filepath.Dir(upper)
		}
	}
	r.Fatal(mounts, "has no upperdir")
	return ""
}

func TestStoredBlockRoot(t *testing.T) {
	fixtures.Keep(t, "block-root", func(t *testing.T, dir string) {
		r := onAgentvm(t)
		c := r.start(withBlockRoot, annotate("disk-size", "16Mi"))
		c.sh("cd /; rm /bin/vi; " + leaveMarks)
		c.end()
		container, err := client.LoadContainer(r.ctx, c.ID())
		r.check(err)
		r.must("sh", "-ec", "cp $0/*.agentvm-disk-* $1", r.snapshotDir(container), dir)
	}, func(t *testing.T, dir string) {
		r := onAgentvm(t)
		container := r.container(busybox, withBlockRoot)
		r.must("sh", "-ec", "cp $0/* $1", dir, r.snapshotDir(container))
		c := r.create(container, cio.NullIO)
		r.check(c.Start(r.ctx))
		r.equal("the files", c.sh("cd /; test ! -e /bin/vi; "+readMarks), marks)
		r.equal("the files on the host", r.must("sh", "-ec", "cd $0; test ! -L bin/vi; "+readMarks, c.rootOf()), marks)
	})
}
