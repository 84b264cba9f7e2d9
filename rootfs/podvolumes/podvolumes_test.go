package podvolumes

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/agentvm/agentvm/agent/volumes"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

// guest runs the agent's code in a directory.
type guest struct {
	wire.AgentService
	dir  string
	made []string
}

func (g *guest) MakeVolume(_ context.Context, v *wire.Volume) (*emptypb.Empty, error) {
	g.made = append(g.made, fmt.Sprint(v.Name, " ", v.Size))
	return nil, os.Mkdir(filepath.Join(g.dir, v.Name), 0o755)
}

func (g *guest) Mirror(_ context.Context, r *wire.MirrorRequest) (*emptypb.Empty, error) {
	return nil, volumes.Mirror(filepath.Join(g.dir, r.Volume), r)
}

func sh(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.Join(strings.Fields(string(output)), " ")
}

func hidesNothing() []string { return nil }

func noDisk(string, string) (string, error) { return "", nil }

func TestEachVolumeHasOnePlace(t *testing.T) {
	pod := t.TempDir()
	if err := unix.Mount("tmpfs", pod, "tmpfs", 0, ""); err != nil {
		t.Skipf("this needs root, as `make test-unit` has: %v", err)
	}
	defer unix.Unmount(pod, unix.MNT_DETACH) //nolint:errcheck // The test's directory cannot be removed otherwise.
	sh(t, pod, `e=`+emptyDirs+`; s=volume-subpaths; mkdir -p $e/disk/a/disk $e/ram $s/disk/c/0 $s/ram/c/1 host/part $s/host/c/2; touch file
		mount -t tmpfs -o size=1m tmpfs $e/ram; mkdir "$e/ram/x y"
		mount --bind $e/disk/a/disk $s/disk/c/0; mount --bind "$e/ram/x y" $s/ram/c/1; mount --bind host/part $s/host/c/2`)
	g := &guest{dir: t.TempDir()}
	var shared []string
	set := New(t.Context(), g, func(s share.Share) error {
		shared = append(shared, fmt.Sprint(strings.TrimPrefix(s.Source, pod), " ", s.ReadOnly))
		return nil
	}, hidesNothing)
	for _, c := range []struct {
		source   string
		readOnly bool
		want     Place
	}{
		{"volume-subpaths/disk/c/0", true, Place{Path: "/run/shares/volume-1", Subpath: "a/disk"}},
		{emptyDirs + "/disk", false, Place{Path: "/run/shares/volume-1"}},
		{emptyDirs + "/ram", true, Place{Path: "/run/volumes/volume-2", InGuest: true}},
		{"volume-subpaths/ram/c/1", false, Place{Path: "/run/volumes/volume-2", Subpath: "x y", InGuest: true}},
		{"volume-subpaths/host/c/2", true, Place{Path: "/run/shares/volume-3"}},
		{"host/part", true, Place{Path: "/run/shares/volume-3"}},
		{"host/part", false, Place{Path: "/run/shares/volume-4"}},
		{"file", false, Place{}},
	} {
		bind := share.Share{Source: filepath.Join(pod, c.source), ReadOnly: c.readOnly}
		if got, err := set.Place(t.Context(), bind, false, noDisk); err != nil || got != c.want {
			t.Errorf("%s: got %v, %v, want %v", c.source, got, err, c.want)
		}
	}
	if got, err := set.Place(t.Context(), share.Share{Source: pod + "/host"}, true, noDisk); err != nil || got != (Place{}) {
		t.Errorf("a container that keeps its own share got %v, %v", got, err)
	}
	want := "[/" + emptyDirs + "/disk false /volume-subpaths/host/c/2 true /host/part false] [volume-2 1048576]"
	if got := fmt.Sprint(shared, g.made); got != want {
		t.Errorf("shared and made %s", got)
	}
}

func TestEmptyDirIsOfferedToTheDiskOnce(t *testing.T) {
	pod := t.TempDir()
	source := filepath.Join(pod, emptyDirs, "scratch")
	sh(t, pod, "mkdir -p "+source)
	if unix.Mount("ramfs", pod, "ramfs", 0, "") == nil { // An emptyDir on tmpfs would be taken for one in memory.
		defer unix.Unmount(pod, unix.MNT_DETACH) //nolint:errcheck // The test's directory cannot be removed otherwise.
		sh(t, pod, "mkdir -p "+source)
	}
	var offers []string
	set := New(t.Context(), &guest{dir: t.TempDir()}, func(s share.Share) error { return fmt.Errorf("%s was shared", s.Source) },
		hidesNothing)
	for _, readOnly := range []bool{true, false} {
		got, err := set.Place(t.Context(), share.Share{Source: source, ReadOnly: readOnly}, false,
			func(podDir, source string) (string, error) {
				offers = append(offers, podDir, source)
				return wire.DiskPath(7) + "/scratch", nil
			})
		if want := (Place{Path: wire.DiskPath(7) + "/scratch", InGuest: true, OnDisk: true}); err != nil || got != want {
			t.Errorf("got %v, %v, want %v", got, err, want)
		}
	}
	if fmt.Sprint(offers) != fmt.Sprint([]string{pod, source}) {
		t.Errorf("the disk was offered %q", offers)
	}
}

func TestMirrorFollowsEachVersion(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, dir := &guest{dir: t.TempDir()}, filepath.Join(t.TempDir(), "kubernetes.io~configmap/settings")
		sh(t, "/", "mkdir -p "+dir+"; cd "+dir+`; mkdir -p ..1/sub; echo one >..1/a; chmod 640 ..1/a; ln -s ..1 ..data
			for n in 1 2 3 4 5; do head -c 1000000 /dev/zero >..1/sub/$n; done`)
		place, err := New(t.Context(), g, nil, hidesNothing).Place(t.Context(), share.Share{Source: dir, ReadOnly: true}, false, noDisk)
		if err != nil || !place.InGuest {
			t.Fatal(place, err)
		}
		check := func(script, want string) {
			if got := sh(t, g.dir+"/volume-1", "LC_ALL=C ls -A; "+script); got != want {
				t.Errorf("the guest has %q, want %q", got, want)
			}
		}
		check("cat a; stat -Lc %a a; cat sub/* | wc -c; mkdir mounted", "..1 ..data a sub one 640 5000000")
		sh(t, dir, "mkdir ..2; echo two >..2/a; echo new >..2/b; ln -sfn ..2 ..data; rm -r ..1")
		time.Sleep(time.Second)
		synctest.Wait()
		check("cat a b", "..2 ..data a b mounted two new")
	})
}

func TestContainersShareAVolumeOnlyIfTheyCoverTheSameParts(t *testing.T) {
	dir := t.TempDir()
	var shared []int
	set := New(t.Context(), nil, func(s share.Share) error {
		shared = append(shared, len(s.Covers))
		return nil
	}, hidesNothing)
	var places []string
	for _, covers := range [][]share.Cover{{{Path: ".env", Target: "/a/.env"}}, nil, {{Path: ".env", Target: "/b/.env"}}} {
		place, err := set.Place(t.Context(), share.Share{Source: dir, Covers: covers}, false, noDisk)
		if err != nil {
			t.Fatal(err)
		}
		places = append(places, filepath.Base(place.Path))
	}
	if got := fmt.Sprint(places, shared); got != "[volume-1 volume-2 volume-1] [1 0]" {
		t.Errorf("placed and shared %s", got)
	}
}

func TestCopyLeavesOutWhatIsHiddenOrCovered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, dir := &guest{dir: t.TempDir()}, filepath.Join(t.TempDir(), "kubernetes.io~secret/keys")
		sh(t, "/", "mkdir -p "+dir+"; cd "+dir+`; mkdir -p ..1/sub; ln -s ..1 ..data
			for name in .env covered later other plain sub/key; do echo $name >..1/$name; done`)
		var hide atomic.Pointer[[]string]
		hide.Store(&[]string{"**/.env*", "/run/keys/sub", "/second/other"})
		set := New(t.Context(), g, nil, func() []string { return *hide.Load() })
		place := func(target, resolved string) {
			bind := share.Share{Source: dir, ReadOnly: true, Target: target, RealTarget: resolved, Covers: []share.Cover{{Path: "..1/covered"}}}
			if _, err := set.Place(t.Context(), bind, false, noDisk); err != nil {
				t.Fatal(err)
			}
		}
		check := func(want string) {
			t.Helper()
			if got := sh(t, g.dir+"/volume-1", "test -e covered; find . -type f -exec cat {} + | sort"); got != want {
				t.Errorf("the guest has %q, want %q", got, want)
			}
		}
		place("/var/run/keys", "/run/keys")
		check("later other plain")
		place("/second", "/second")
		check("later plain")
		hide.Store(&[]string{"**/{.env,later,other,sub}"})
		time.Sleep(time.Second)
		synctest.Wait()
		check("plain")
	})
}
