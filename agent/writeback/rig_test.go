package writeback

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/fileserver/layer"
	"github.com/agentvm/agentvm/rootfs/share"
)

// unpack makes the image. Each file has its own time, because a comparison tells files apart only by their attributes.
const unpack = `mkdir -p a/b/c a/d d/a e; for f in a/a a/b/a a/b/c/d d/b d/a/c c; do echo "the image's $f" >$f; done
	ln -s nowhere a/e; chown 7:8 a/b d/b; chmod 2750 d; for f in $(find . -mindepth 1); do touch -h -d @$((n += 1)) $f; done`

// side is one side's copy of a tree. A volume is its own upper directory.
type side struct{ view, upper string }

// rig is both sides of the write-back in one process. This machine's kernel stands for the guest's.
type rig struct {
	*testing.T
	dir         string
	isVolume    bool
	guest, host side
	// ignoreLinks keeps describe from telling which names are the same file.
	ignoreLinks bool
	kernel      *testKernel
	set         *Set
	recorder    *recorder
	// stop ends both sides at once, and sends nothing more.
	stop func()
}

func (r *rig) check(errs ...error) {
	r.Helper()
	if err := errors.Join(errs...); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) equal(what string, got, want any) {
	r.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// eventually has a timeout that only tells a hang from a slow machine.
func (r *rig) eventually(what string, happened func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("it never happened that %s", what)
		}
	}
}

func (r *rig) sh(dir, script string) string {
	r.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	output, err := cmd.CombinedOutput()
	if err != nil {
		r.Fatalf("%s: %v\n%s", script, err, output)
	}
	return string(bytes.TrimSpace(output))
}

func (r *rig) mount(kind, dir, options string) {
	r.Helper()
	r.check(os.MkdirAll(dir, 0o755))
	if err := unix.Mount(kind, dir, kind, 0, options); err == unix.EPERM {
		r.Skip("this needs root, as `make test-unit` has")
	} else {
		r.check(err)
	}
	r.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
}

// newRig returns a root or a volume whose two sides have not been started. The guest's files go in disk, or on a tmpfs if that
// is "".
func newRig(t *testing.T, isVolume bool, disk string) *rig {
	r := &rig{T: t, dir: t.TempDir(), isVolume: isVolume, kernel: newTestKernel(!isVolume)}
	r.mount("tmpfs", r.dir+"/host", "")
	if disk == "" {
		disk = r.dir + "/disk"
		r.mount("tmpfs", disk, "")
	}
	if !isVolume {
		r.mount("tmpfs", r.dir+"/image", "")
		r.sh(r.dir+"/image", unpack)
	}
	r.guest, r.host = r.newSide(disk), r.newSide(r.dir+"/host")
	return r
}

func (r *rig) newSide(dir string) side {
	s := side{dir + "/upper", dir + "/upper"}
	r.check(os.Mkdir(s.upper, 0o755), unix.UtimesNano(s.upper, []unix.Timespec{{Sec: 1e9}, {Sec: 1e9}}))
	if !r.isVolume {
		s.view = dir + "/merged"
		r.check(os.Mkdir(dir+"/work", 0o700))
		r.mount("overlay", s.view, fmt.Sprintf(
			"lowerdir=%s/image,upperdir=%s,workdir=%s/work,index=off,metacopy=off,redirect_dir=off", r.dir, s.upper, dir))
	}
	return s
}

// started returns a new root, as a container's first start has it.
func started(t *testing.T) *rig {
	r := newRig(t, false, "")
	r.start(share.Basis{}, true)
	return r
}

// toGuest leads to the guest of the test that is running.
type toGuest struct{ atomic.Pointer[stream.Stream] }

// Write never fails, or the server would stop announcing changes to later guests.
func (g *toGuest) Write(p []byte) (int, error) {
	_, _ = g.Load().Write(p)
	return len(p), nil
}

// The tests take turns with one server, because it keeps an inotify instance for the life of its process.
var (
	currentGuest toGuest
	server       = sync.OnceValue(func() *layer.Server {
		return layer.New(&currentGuest, layer.Options{Descriptors: descriptors, NoteWork: func() {}})
	})
)

func (r *rig) openDir(path string) int {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	r.check(err)
	return fd
}

// start connects the two sides. fresh says that the guest's disk is new.
func (r *rig) start(basis share.Basis, fresh bool) {
	r.Helper()
	guestEnd, hostEnd := stream.New(), stream.New()
	near, far := net.Pipe()
	guestEnd.Attach(near)
	hostEnd.Attach(far)
	currentGuest.Store(hostEnd)

	hostFiles, err := os.ReadDir(r.host.upper)
	r.check(err)
	tree := Tree{
		Name: "tree", View: r.guest.view, WriteBack: true, Fresh: fresh, Compare: r.isVolume || !fresh || len(hostFiles) > 0,
	}
	spec, fds := share.Layer{Name: tree.Name, Compare: tree.Compare, Basis: basis}, []int{r.openDir(r.host.view)}
	if !r.isVolume {
		tree.Upper, spec.Upper, fds = r.guest.upper, r.host.upper, append(fds, r.openDir(r.host.upper))
	}
	r.check(server().Add(spec, fds))
	served := make(chan error)
	go func() {
		err := server().Serve(hostEnd)
		_ = hostEnd.Close()
		served <- err
	}()

	r.recorder = &recorder{ReadWriteCloser: guestEnd}
	set, err := New(r.recorder)
	r.check(err)
	r.set, set.kernel = set, r.kernel
	r.stop = sync.OnceFunc(func() {
		set.Close()
		_ = hostEnd.Close()
		if err := <-served; !errors.Is(err, stream.ErrClosed) {
			r.Errorf("the server has ended with %v", err)
		}
		server().Remove(tree.Name)
	})
	r.Cleanup(r.stop)
	r.check(set.Add(tree))
}

// betweenRounds keeps the background from starting a round while do runs.
func (r *rig) betweenRounds(do func()) {
	r.set.mu.Lock()
	defer r.set.mu.Unlock()
	do()
}

// run runs a script in the guest, between two rounds.
func (r *rig) run(script string) {
	r.Helper()
	r.betweenRounds(func() { r.sh(r.guest.view, script) })
}

// barrier is what an exit waits for. The two sides must then have the same files.
func (r *rig) barrier() {
	r.Helper()
	r.check(r.set.Sync(All, true))
	r.checkSame()
}
