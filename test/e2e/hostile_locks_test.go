//go:build e2e

package e2e

import (
	"strings"
	"testing"
)

func TestHostileGuestKeepsLocksOnlyWhileItLives(t *testing.T) {
	s := newHostileRig(t)
	g := s.hostile()
	host := folder{s.rig, g.rw}.onHost()
	s.equal("the outcome", g.act("keep-locks"), "allowed [], refused with EINVAL ENOSYS EROFS")
	s.equal("the read-only file", read(g.ro+"/file"), "kept")
	// The locks are advisory, so the host can still use the file.
	host.does(`open f file rw; flock f r -> EAGAIN; lock f r 0 1 -> EAGAIN; write f 0 I; read f -> "Inside"`)

	s.write(g.rw+"/bytes", "")
	s.equal("the last locks of a flood", g.act("flood-locks", 8400), "no locks available, no locks available")
	if held := strings.Count(read("/proc/locks"), ":"+s.must("stat", "-c", "%i", g.rw+"/bytes")+" "); held == 0 || held > 8192 {
		s.Errorf("the host's kernel has %d byte locks", held)
	}
	s.equal("what it may read at the end", g.act("read"), "Inside")

	host.begin("wait-flock f w")
	s.remove(g)
	s.equal("the waiter's answer", host.answer(), "ok")
	host.does("lock f w 0 0; open b bytes rw; lock b w 0 0")
}
