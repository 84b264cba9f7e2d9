//go:build e2e

package e2e

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

// fallbacksAfter returns a function that lists the lines in containerd's log, from now on, that speak of a shared root.
func fallbacksAfter() func() string {
	start := len(read(envDir + "/containerd.log"))
	return func() string {
		logged := read(envDir + "/containerd.log")[start:]
		return strings.Join(regexp.MustCompile(`(?m)^.*shared.*$`).FindAllString(logged, -1), "\n")
	}
}

func TestRootIsNativeByDefault(t *testing.T) {
	r := onAgentvm(t)
	fallbacks := fallbacksAfter()
	container := r.container(busybox, withPolicy(r.policy(`protect: [git]`+"\n"+`hide: ["**/.env"]`)))
	c := r.started(container, cio.NullIO)
	r.equal("the type of the root", c.sh(typeOf("/")), "overlay")
	r.equal("whether it has a disk", exists(r.snapshotDir(container)+"/fs.agentvm-disk-1"), true)
	// A running container cannot change its root.
	r.fails([]string{"agentvm", "policy", "set", c.ID(), r.policy("protect: [/etc/passwd]")}, "/etc/passwd")

	shared := []string{"--runtime-config-path", r.settings(`rootfs = "shared"`)}
	r.equal("the root that an annotation chooses over the setting",
		r.must(r.ctrRun(append(shared, annotation("rootfs", "native")), "sh", "-c", typeOf("/"))...), "overlay")
	r.equal("the root that is shared on request", r.start(withSharedRoot).sh(typeOf("/")), "fuse")
	r.equal("the fallbacks in the log", fallbacks(), "")
}

func TestRootFallsBackToSharedUnlessItIsNamed(t *testing.T) {
	for _, c := range []struct {
		name, reason string
		flags        func(r *rig) []string
		// proof is a script that shows that the container got what it asked for.
		proof string
	}{
		{"user namespace", "user namespace", func(*rig) []string {
			return []string{"--uidmap", "0:100000:65536", "--gidmap", "0:100000:65536"}
		}, "grep -q 100000 /proc/self/uid_map"},
		{"protected path", "/etc/passwd", func(r *rig) []string {
			return []string{annotation("policy", r.policy("protect: [/etc/passwd]"))}
		}, "rm /etc/passwd 2>&1 | grep -q 'not permitted'"},
		{"hidden path", "/etc/group", func(r *rig) []string {
			return []string{annotation("policy", r.policy("hide: [/etc/group]"))}
		}, "test ! -e /etc/group"},
		{"snapshotter", "overlay", func(*rig) []string { return []string{"--snapshotter", "native"} }, "test -e /etc/group"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := onAgentvm(t)
			flags, fallbacks := c.flags(r), fallbacksAfter()
			r.equal("the type of the root", r.must(r.ctrRun(flags, "sh", "-ec", c.proof+"; touch /root/new; "+typeOf("/"))...), "fuse")
			r.within(5*time.Second, "the fallback is logged", func() bool { return fallbacks() != "" })
			r.contains("the line in the log", fallbacks(), c.reason)
			for _, root := range []string{"native", "block"} {
				r.fails(r.ctrRun(slices.Concat(flags, []string{annotation("rootfs", root)}), "true"), c.reason)
			}
		})
	}
}

// The container also has a snapshot of busybox, which the spec's own root overrides.
func TestRootThatTheSpecNamesIsUsed(t *testing.T) {
	likeRunc(t, func(r *rig) {
		dir := r.nerdctl().underRunc().idle(busybox).export()
		r.write(dir+"/own", "own\n")
		r.equal("the root's file", r.start(oci.WithRootFSPath(dir)).sh("cat /own; echo guest >>/own"), "own")
		r.equal("that file on the host", read(dir+"/own"), "own\nguest\n")
	})
}

func TestRootCRIFallsBackToSharedWithoutAFreeSlot(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	const mostSlots = 32
	noSlot := regexp.MustCompile("slot|no room")
	p, fallbacks := r.runPod(nil), fallbacksAfter()
	var onDisks []*criContainer
	last := p.idle(object{})
	for ; last.sh("echo kept >/note; "+typeOf("/")) == "overlay"; last = p.idle(object{}) {
		if onDisks = append(onDisks, last); len(onDisks) > mostSlots {
			r.Fatal("the VM never runs out of slots")
		}
	}
	if len(onDisks) == 0 {
		r.Fatal("the first container has no disk")
	}
	r.equal("the root of the container without a slot", last.sh("cat /note; "+typeOf("/")), "kept\nfuse")
	r.within(5*time.Second, "the fallback is logged with its reason", func() bool { return noSlot.MatchString(fallbacks()) })

	named := p.create(object{"command": []string{"true"}, "annotations": podAnnotations("rootfs", "native")})
	if got := r.try("crictl", "start", named.id); got.status == 0 || !noSlot.MatchString(got.stderr) {
		r.Errorf("a container that names its root gets %+v", got)
	}
	r.must("crictl", "stop", "--timeout", "0", onDisks[0].id)
	r.equal("the root of a container that finds a slot again", p.idle(object{}).sh(typeOf("/")), "overlay")
}
