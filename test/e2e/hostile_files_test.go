//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"golang.org/x/sys/unix"
)

func TestHostileGuestStaysInsideItsShares(t *testing.T) {
	s := newHostileRig(t)
	g := s.hostile()
	refused := func(errors string, act ...any) {
		t.Helper()
		s.equal(fmt.Sprint("the outcome of ", act[0]), g.act(act...), "allowed [], refused with "+errors)
	}
	s.equal("what it may read", g.act("read"), "inside")
	readOnly := s.must("stat", g.ro, g.ro+"/file")

	up := "../" + filepath.Base(s.outside)
	refused("EINVAL ENOENT", "bad-names", up, up+"/canary", s.outside+"/canary", "new/../"+up+"/canary")
	s.write(proc(int(g.Pid()), "root/file"), "in the root")
	for _, share := range []string{"/rw", "/"} {
		refused("EINVAL ENOTDIR ENOTSUP EPERM ESTALE", "follow-links", share, s.outside)
	}
	s.equal("the link that it made", link(g.rw+"/to-dir"), s.outside)
	refused("EROFS EXDEV", "write-read-only")
	refused("ENOENT", "other-shares", s.neighbour.ID())

	s.check(unix.Mknod(g.rw+"/zero", unix.S_IFCHR|0o666, int(unix.Mkdev(1, 5))))
	s.check(unix.Mkfifo(g.rw+"/fifo", 0o666))
	refused("EINVAL EPERM ESTALE", "devices", "zero", "fifo")

	s.write(g.rw+"/swapped/canary", "a decoy")
	s.check(os.Symlink(s.outside, g.rw+"/link"))
	racing, stop := context.WithCancel(s.ctx)
	defer stop()
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for racing.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, g.rw+"/swapped", unix.AT_FDCWD, g.rw+"/link", unix.RENAME_EXCHANGE)
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 20_000}, nil)
		}
	})
	g.act("race-links", scaled(500))
	stop()
	swapper.Wait()

	if answered := s.number(g.act("bad-requests")); answered < 2000 {
		s.Errorf("only %d of the bad requests were answered", answered)
	}
	s.equal("the read-only bind", s.must("stat", g.ro, g.ro+"/file"), readOnly)
	s.equal("its file", read(g.ro+"/file"), "kept")

	hoard := 20_000 // more than the server may have open
	if inLab {
		hoard = 2000
	}
	g.act("hoard-files", hoard)
	s.equal("the files that it holds", countEntries(g.rw+"/hoard"), hoard)
	s.equal("what it may read at the end", g.act("read"), "inside")

	// The file server is now blocked on the guest, which must not block the operator.
	g.act("leave-replies")
	s.must("agentvm", "policy", "set", g.ID(), s.policy("protect: [/rw/file]"))
	s.remove(g)
}

// The links are resolved on the host to make mount points, to find the image's roots and to build a block root.
func TestImageWhoseLinksPointAtTheHost(t *testing.T) {
	s := newHostileRig(t)
	credential := s.withCredential(s.startWorld())
	shared := s.TempDir()
	s.write(shared+"/file", "shared")
	for name, root := range map[string]oci.SpecOpts{
		"writable": oci.Compose(), "read-only": oci.WithRootFSReadonly(), "block": withBlockRoot,
		"shared": withSharedRoot, "read-only shared": oci.Compose(withSharedRoot, oci.WithRootFSReadonly()),
	} {
		c := s.container(busybox, small, root, credential, oci.WithProcessCwd("/work/new"),
			bind(shared, "/data/new"), bind(shared, "/climb/other"), bind(shared+"/file", "/etc/hosts"), bind(shared+"/file", "/etc/resolv.conf"))
		mounts, err := client.SnapshotService("").Mounts(s.ctx, c.ID())
		s.check(err)
		s.check(mount.WithTempMount(s.ctx, mounts, func(image string) error {
			s.write(image+s.outside+"/canary", "the image's own")
			for path, target := range map[string]string{
				"/data": s.outside, "/work": s.outside, "/climb": strings.Repeat("../", 20) + s.outside[1:],
				"/etc/hosts": s.outside + "/canary", "/etc/resolv.conf": s.outside + "/canary", "/etc/ssl/cert.pem": s.outside + "/canary",
			} {
				s.check(os.MkdirAll(filepath.Dir(image+path), 0o755))
				s.check(os.RemoveAll(image + path))
				s.check(os.Symlink(target, image+path))
			}
			return nil
		}))
		started := s.create(c, cio.NullIO)
		s.check(started.Start(s.ctx))
		s.equal("what a "+name+" root shows", started.sh("cat /data/new/file /climb/other/file /etc/hosts; tail -n1 $SSL_CERT_FILE"), "sharedsharedsharedthe image's own")
		s.removeInTime(factor, map[string]*task{"a " + name + " root": started})
	}
}
