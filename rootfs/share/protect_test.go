package share_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/internal/wire/stream"
	"github.com/agentvm/agentvm/rootfs/share"
)

// rig is the confined file server, with this machine's kernel as its guest.
type rig struct {
	*testing.T
	*share.Server
	host, guest string
	denials     chan share.Denial
	binary      string
	channel     share.Channel
	device      int
	stream      atomic.Pointer[stream.Stream]

	mu      sync.Mutex
	notices [][]byte
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func newRig(t *testing.T) *rig { return newRigOn(t, share.Files) }

// newRigOn mounts the filesystem that is served on a channel.
func newRigOn(t *testing.T, ch share.Channel) *rig {
	r := &rig{T: t, channel: ch, host: t.TempDir(), guest: t.TempDir(), denials: make(chan share.Denial)}
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err == nil {
		t.Cleanup(func() { _ = unix.Close(device) })
		err = unix.Mount("agentvm", r.guest, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,max_read=%d", device, fuselink.MaxIO))
	}
	if err != nil {
		t.Skipf("this needs FUSE and root, as `make test-unit` has: %v", err)
	}
	t.Cleanup(func() { _ = unix.Unmount(r.guest, unix.MNT_FORCE|unix.MNT_DETACH) })
	r.binary = t.TempDir() + "/agentvm-fs"
	r.sh(".", "CGO_ENABLED=0 go build -buildvcs=false -o "+r.binary+" ../../cmd/agentvm-fs")
	r.device = device
	r.start()
	r.attach()
	go r.relayRequests()
	return r
}

// start gives the guest a new server and a new stream, with no connection between them.
func (r *rig) start() {
	server, err := share.Start(share.Options{
		Binary: r.binary, UID: 61234, GuestMemory: 256 << 20, Launch: (*exec.Cmd).Start,
		OnDenial: func(d share.Denial) {
			select {
			case r.denials <- d:
			case <-r.Context().Done():
			}
		},
	})
	r.check(err)
	r.Cleanup(server.Close)
	r.Server = server
	r.stream.Store(stream.New())
	go r.relayReplies(r.stream.Load())
}

// attach returns the guest's end of a new connection.
func (r *rig) attach() io.Closer {
	near := r.attachChannel(r.channel)
	r.stream.Load().Attach(near)
	return near
}

func (r *rig) attachChannel(ch share.Channel) *os.File {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	r.check(err)
	far, near := os.NewFile(uintptr(fds[0]), "far"), os.NewFile(uintptr(fds[1]), "near")
	r.check(r.Attach(ch, far))
	r.check(far.Close())
	return near
}

// relayReplies does the agent's work. Notices are set aside, as a kernel that waits for a reply may not take them.
func (r *rig) relayReplies(server io.Reader) {
	from := bufio.NewReader(server)
	for buf := make([]byte, fuselink.MaxMessage); ; {
		message, err := fuselink.ReadMessage(from, buf, 16)
		if err != nil {
			return
		}
		if [8]byte(message[8:]) != [8]byte{} {
			_, _ = unix.Write(r.device, message)
		} else {
			r.mu.Lock()
			r.notices = append(r.notices, slices.Clone(message))
			r.mu.Unlock()
		}
	}
}

func (r *rig) relayRequests() {
	for buf := make([]byte, fuselink.MaxMessage); ; {
		if n, err := unix.Read(r.device, buf); err == nil {
			_, _ = r.stream.Load().Write(buf[:n])
		} else if err != unix.EINTR {
			return
		}
	}
}

func (r *rig) try(dir, script string) (string, error) {
	cmd := exec.Command("sh", "-ec", `cd "$0"; `+script, dir)
	cmd.Env = append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_SYSTEM=/dev/null", "LC_ALL=C",
		"GIT_AUTHOR_NAME=a", "GIT_AUTHOR_EMAIL=a@example.com", "GIT_COMMITTER_NAME=a", "GIT_COMMITTER_EMAIL=a@example.com")
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func (r *rig) sh(dir, script string) {
	r.Helper()
	if out, err := r.try(dir, script); err != nil {
		r.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func (r *rig) refuses(dir string, scripts ...string) {
	r.Helper()
	for _, script := range scripts {
		if out, err := r.try(dir, script); err == nil || !strings.Contains(out, "not permitted") {
			r.Errorf("%s: %v\n%s", script, err, out)
		}
	}
}

func (r *rig) add(name, source string, s share.Share) string {
	s.Name, s.Source, s.Recursive = name, r.host+"/"+source, true
	r.check(r.Add(s))
	return r.guest + "/" + name
}

func TestGitWorksUnderItsPreset(t *testing.T) {
	r := newRig(t)
	r.sh(r.host, `mkdir lower upper work root; mkdir lower/etc; echo kept >lower/etc/kept; echo >lower/etc/free
		mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root
		git init -qb main origin; git -C origin commit -qm one --allow-empty; git clone -q origin w; ln -s w link
		git -C origin commit -qm two --allow-empty
		cd w; git -c protocol.file.allow=always submodule -q add ../origin lib; git commit -qm lib
		git worktree add -q ../tree; git config core.hooksPath .husky/_`)
	defer r.sh(r.host, "umount -l root")
	root := r.add("root", "root", share.Share{Export: share.Export{Root: true}, Target: "/"})
	w := r.add("w", "link", share.Share{Target: "/w"})
	r.check(r.Enforce(share.Rules{Protect: []string{"git", "/w/.mcp.json", "/etc/kept"}}))

	r.sh(w, `echo a >a; mkdir d; ln -s ../a d/l; git add .; git commit -qm a; git branch b; git checkout -q b
		echo b >b; git add b; git commit -qm b; git checkout -q main; echo c >a; git stash -q; git merge -q --no-ff -m m b
		git stash pop -q; git commit -qam c; git fetch -q; git tag v1; git branch -qd b; git -C lib commit -qm x --allow-empty
		git commit -qam lib; git rebase -qf HEAD~2; git gc -q; git fsck`)
	r.sh(root, "echo x >>etc/free; git clone -q "+w+" clone; git init -q new; git -C new config a.b c")
	r.refuses(root, "/bin/echo x >>etc/kept", "mv etc moved")
	r.refuses(w, "touch .mcp.json", "touch .git/hooks/pre-commit", "git config core.fsmonitor x", "git -C lib config a.b c",
		"/bin/echo x >>.git/config", "mv .git old", "mkdir .husky", "git init -q nested", "mkdir -p x/objects x/refs; touch x/HEAD")
	r.sh(r.host+"/w", "git fsck; git diff --quiet HEAD")
}

func TestSetIsReplacedWhileDenialsGoUnheard(t *testing.T) {
	r := newRig(t)
	r.sh(r.host, "mkdir -p w/ro; touch w/file")
	w := r.add("w", "w", share.Share{Target: "/w"})
	r.add("ro", "w/ro", share.Share{Target: "/w/ro", ReadOnly: true})
	r.check(r.Enforce(share.Rules{}))
	r.sh(w, "echo one >file")

	r.check(r.Enforce(share.Rules{Protect: []string{"/w/file"}}))
	r.refuses(w, "rm file", "for i in $(seq 3000); do echo ro/$i; done | xargs mkdir")
	r.check(r.Enforce(share.Rules{}))
	r.sh(w, "rm file")
	for _, want := range []share.Denial{{Path: "/w/file", Operation: "unlink", Rule: "/w/file"}, {Path: "/w/ro/1", Operation: "mkdir", Rule: "ro:/w/ro"}} {
		select {
		case got := <-r.denials:
			if got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		case <-time.After(10 * time.Second):
			t.Fatalf("%+v was not reported", want)
		}
	}

	for _, entry := range []string{"", "relative", "/w/../x", "/w/", "/" + strings.Repeat("x", 200<<10)} {
		if r.Enforce(share.Rules{Protect: []string{entry}}) == nil {
			t.Errorf("%.20q was accepted", entry)
		}
	}
	r.Close()
	if r.Enforce(share.Rules{Protect: []string{"git"}}) == nil {
		t.Error("a server that has gone protected something")
	}
}
