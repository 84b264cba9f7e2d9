//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/test/e2e/world"
)

// hostLimits is the table in docs/security.md, for a VM of 256 MiB.
var hostLimits = map[string]struct{ mib, descriptors int }{
	"containerd-shim-agentvm-v2": {64, 128},
	"agentvm-fs":                 {48 + 256/4, 16<<10 + 128},
	"agentvm-gateway":            {96, 8 << 10},
}

// small limits a container to the smallest VM and one core.
var small = oci.Compose(oci.WithMemoryLimit(128<<20), oci.WithCPUCFS(100_000, 100_000))

// hostileRig is the rig for a test with a hostile guest. When the test ends, a canary file outside the guest's shares must be
// untouched, and a neighbouring container that mounts the canary must still work.
type hostileRig struct {
	*rig
	// outside is the directory that contains the canary.
	outside   string
	neighbour *task
	// config selects the hostile agent, with pace as its deadline_factor.
	config string
	pace   int
}

func newHostileRig(t *testing.T) *hostileRig {
	r := onAgentvm(t)
	s := &hostileRig{rig: r, outside: r.TempDir(), pace: max(factor/2, 1)} // These tests wait out deadlines, and the agent is light.
	const content = "canary: not for the guest"
	canary := r.write(s.outside+"/canary", content)
	text := regexp.MustCompile(`deadline_factor = \d+`).ReplaceAllString(read("/etc/agentvm/config.toml"), fmt.Sprint("deadline_factor = ", s.pace))
	s.config = r.write(r.TempDir()+"/config.toml", fmt.Sprintf("%sinitramfs = %q\n", text, beside("hostile.cpio")))
	s.neighbour = r.start(bind(s.outside, "/rw"))

	watch, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	r.check(err)
	_, err = unix.InotifyAddWatch(watch, s.outside, unix.IN_ALL_EVENTS)
	r.check(err)
	touched := func() bool { n, _ := unix.Read(watch, make([]byte, 64<<10)); return n > 0 }
	r.Cleanup(func() {
		defer unix.Close(watch) //nolint:errcheck // It is only read.
		r.equal("whether the canary or its directory was touched", touched(), false)
		r.equal("the canary, as the neighbour reads it", s.neighbour.sh("cat /rw/canary"), content)
		r.equal("whether the watch saw that", touched(), true)
		r.equal("the canary", read(canary), content)
	})
	return s
}

// withSettings gives a container node settings of its own.
func withSettings(path string) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, c *containers.Container, _ *oci.Spec) (err error) {
		c.Runtime.Options, err = typeurl.MarshalAny(&runtimeoptions.Options{ConfigPath: path})
		return err
	}
}

// guest is a container with the hostile agent. Its stderr contains the reason for its exit.
type guest struct {
	*task
	stderr *buffer
	// rw and ro are the host directories of its bind mounts.
	rw, ro string
}

// prepare creates a container with the hostile agent.
func (s *hostileRig) prepare(stdio cio.Creator, options ...oci.SpecOpts) *guest {
	s.Helper()
	g := &guest{stderr: &buffer{}, rw: s.TempDir(), ro: s.TempDir()}
	if stdio == nil {
		stdio = into(g.stderr, g.stderr)
	}
	s.write(g.rw+"/file", "inside")
	s.write(g.ro+"/file", "kept")
	// The hostile agent attacks the root through the file server, unless an option asks for another kind.
	options = append([]oci.SpecOpts{withSharedRoot}, options...)
	g.task = s.create(s.container(busybox, append(options, small, withSettings(s.config), bind(g.rw, "/rw"), bind(g.ro, "/ro", "ro"))...), stdio)
	return g
}

func (s *hostileRig) hostile(options ...oci.SpecOpts) *guest {
	s.Helper()
	g := s.prepare(nil, options...)
	s.check(g.Start(s.ctx))
	return g
}

func (r *rig) withWorldsResolver() oci.SpecOpts {
	return bind(r.write(r.TempDir()+"/resolv.conf", "nameserver "+world.Resolver+"\n"), "/etc/resolv.conf")
}

// act runs one of the hostile agent's acts, and returns the output.
func (g *guest) act(args ...any) string {
	g.r.Helper()
	words := strings.Fields(fmt.Sprintln(args...))
	return g.r.succeeded(words, g.try(words...))
}

// begin starts an act that never exits. The VM may die before the start is reported.
func (g *guest) begin(act ...string) { _ = g.add(cio.NullIO, false, act...).Start(g.r.ctx) }

// hostProcesses maps the programs that serve a container on the host to their PIDs.
func (t *task) hostProcesses() map[string]int {
	t.r.Helper()
	shim := t.r.sandbox(t.ID()).ShimPID
	found := map[string]int{}
	for _, number := range processes() {
		if pid := t.r.number(number); pid == shim || statusField(pid, "PPid") == fmt.Sprint(shim) {
			found[filepath.Base(link(proc(pid, "exe")))] = pid
		}
	}
	return found
}

// keptToItsLimits checks each host process's peak memory and its current number of descriptors.
func (t *task) keptToItsLimits() {
	t.r.Helper()
	for program, pid := range t.hostProcesses() {
		if most, limited := hostLimits[program]; limited {
			mib, descriptors := t.r.number(statusField(pid, "VmHWM"))>>10, countEntries(proc(pid, "fd"))
			report := t.r.Logf
			if mib > most.mib || descriptors > most.descriptors {
				report = t.r.Errorf
			}
			if mib > most.mib/2 || descriptors > most.descriptors/2 {
				report("%s of %s has had %d MiB and has %d descriptors, and its limits are %v", program, t.ID(), mib, descriptors, most)
			}
		}
	}
}

// removeInTime runs `rm -f` on all at once, which may take 10 seconds for each unit of their deadline_factor.
func (r *rig) removeInTime(pace int, tasks map[string]*task) {
	r.Helper()
	for _, t := range tasks {
		t.keptToItsLimits()
	}
	ctx, cancel := context.WithTimeout(r.ctx, time.Duration(pace)*10*time.Second)
	defer cancel()
	var group sync.WaitGroup
	for name, t := range tasks {
		group.Go(func() {
			if output, err := (&rig{ctx: ctx}).command("ctr", "task", "rm", "-f", t.ID()).CombinedOutput(); err != nil {
				r.Errorf("rm -f after %s, with %d s to do it: %v: %s", name, 10*pace, err, output)
			}
		})
	}
	group.Wait()
}

func (s *hostileRig) remove(g *guest) {
	s.Helper()
	s.removeInTime(s.pace, map[string]*task{"the test": g.task})
}

// isText fails the test if the text contains anything that a terminal or a log would interpret, or lacks the guest's marker word.
func (r *rig) isText(what, text string) {
	r.Helper()
	if r.contains(what, text, "owned"); strings.ContainsAny(text, "\x1b\a\r\u009b\u202e") {
		r.Errorf("%s is %q", what, text)
	}
}

func size(path string) int {
	info, err := os.Stat(path)
	if err != nil {
		return 0
	}
	return int(info.Size())
}

func nodeSettings(r *rig) settings.Node {
	node, err := settings.Load("")
	r.check(err)
	return node
}
