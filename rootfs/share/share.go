// Package share is the shim's side of live shares: it starts a VM's file server and hands it mounts.
package share

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/lean"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// Share is a host file or directory that a guest may use.
type Share struct {
	Export
	Source string
	// Tree, if it is set, is a detached mount to serve in place of a copy of the mount at Source. Add changes the mount's
	// attributes, and the caller closes the file afterwards. Only an Image may leave Source empty.
	Tree *os.File `json:"-"`
	// Image marks files that never change while they are shared. They are served read-only on the Images channel, as a Root.
	// Neither Covers nor Rules apply to them.
	Image bool
	// Target is the path at which the container mounts the share.
	Target string
	// Container is the ID of the container that mounts the share.
	Container string
	// Common marks a share that a pod's containers use in place of their own shares. Protected paths are not resolved in it,
	// because the containers' own shares lead to the same files.
	Common   bool
	ReadOnly bool
	// Recursive includes the mounts below Source.
	Recursive bool
	// Mount, if it is not zero, is the ID of the mount whose top Source must be.
	Mount int
	// Covers lists the container's other mounts inside this share.
	Covers []Cover
	// Provided marks a file that agentvm itself gives the container, which no policy hides.
	Provided bool
	// RealTarget is Target with symbolic links resolved. It is set together with Covers.
	RealTarget string `json:"-"`
	// Owners is set for an ID-mapped mount.
	Owners *Owners `json:"-"`
}

// Options configures a file server.
type Options struct {
	Binary string
	// UID is the server's dedicated user, so that no other process shares its inotify quota.
	UID int
	// GuestMemory bounds how many files an honest guest can remember.
	GuestMemory int64
	// Launch starts a command in the sandbox's cgroup.
	Launch func(*exec.Cmd) error
	// UserNamespace creates a user namespace with the given mappings, each as CONTAINER:HOST:SIZE[,…].
	UserNamespace func(uids, gids string) (*os.File, error)
	// OnDenial, if set, is called for each refused request, one at a time. Denials are dropped if it cannot keep up.
	OnDenial func(Denial)
}

// Overhead is the most memory that a guest's file server needs. The server keeps a node for each inode in the guest's cache, at a
// quarter of the guest's cost.
func Overhead(guestMemory int64) int64 {
	return 48<<20 + guestMemory/4
}

// Server is a running file server.
type Server struct {
	options Options
	cmd     *exec.Cmd
	control *os.File
	output  *tail.Buffer
	done    chan struct{}
	answers chan Report // closed when the control socket ends

	// overlays holds the mount point of each layer that is an overlay, by name.
	overlays sync.Map

	mu    sync.Mutex // held from a message until its answer
	rules Rules      // guarded by mu
}

// Start launches a server with nothing to serve, and does not wait for it.
func Start(o Options) (*Server, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("start the file server: %w", err)
	}
	far := os.NewFile(uintptr(fds[1]), "control")
	defer far.Close() //nolint:errcheck // The server has its own copy.
	s := &Server{
		options: o, control: os.NewFile(uintptr(fds[0]), "control"), output: tail.New(),
		done: make(chan struct{}), answers: make(chan Report, 1),
	}
	s.cmd = &exec.Cmd{
		Path: o.Binary, Args: []string{o.Binary, strconv.Itoa(o.UID), strconv.FormatInt(o.GuestMemory, 10)},
		Env: lean.Env(1), // The server adds a second CPU when it is busy.
		Dir: "/", Stdout: s.output, Stderr: s.output, ExtraFiles: []*os.File{far},
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID, Setsid: true},
	}
	if err := o.Launch(s.cmd); err != nil {
		return nil, errors.Join(fmt.Errorf("start the file server: %w", err), s.control.Close())
	}
	go func() {
		defer close(s.done)
		_ = s.cmd.Wait() // Err reads the outcome.
	}()
	go s.listen(o.OnDenial)
	return s, nil
}

// maxWaitingDenials bounds the denials that are queued for OnDenial.
const maxWaitingDenials = 256

// listen reads reports until the server exits. It never waits for onDenial, so a denial cannot delay an answer.
func (s *Server) listen(onDenial func(Denial)) {
	defer close(s.answers)
	denials := make(chan Denial, maxWaitingDenials)
	defer close(denials)
	if onDenial != nil {
		go func() {
			for denial := range denials {
				onDenial(denial)
			}
		}()
	}
	for body := make([]byte, maxMessage); ; {
		n, err := s.control.Read(body)
		if err != nil {
			return
		}
		var r Report
		switch {
		case json.Unmarshal(body[:n], &r) != nil:
		case r.Denial != nil:
			trySend(denials, *r.Denial)
		case r.Refresh != "":
			s.refresh(r.Refresh)
		default:
			trySend(s.answers, r)
		}
	}
}

func trySend[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

// Add gives the server a private copy of the mount at a share's source, which it serves from the next Enforce or Settle. The
// server can reach nothing above the source. The host's kernel enforces ReadOnly, except where a writable share contains the same
// files at the same path: there the server enforces it.
func (s *Server) Add(share Share) error {
	fd, err := share.clone()
	if err != nil {
		return fmt.Errorf("share %s: %w", share.Source, err)
	}
	defer unix.Close(fd) //nolint:errcheck // The server has its own copy.
	if err := restrict(fd, share.ReadOnly || share.Image); err != nil {
		return fmt.Errorf("restrict the share of %s (the host needs Linux 5.12 or later): %w", share.Source, err)
	}
	if err := s.mapOwners(fd, share.Owners); err != nil {
		return fmt.Errorf("map the owners of %s, which its filesystem must support: %w", share.Source, err)
	}
	source, err := share.realSource()
	if err != nil {
		return fmt.Errorf("share %s: %w", share.Source, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.send(Message{Share: &share, RealSource: source}, unix.UnixRights(fd))
}

// restrict makes a detached mount private, and keeps the server from running or opening anything special in it.
func restrict(mount int, readOnly bool) error {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC, Propagation: unix.MS_PRIVATE}
	if readOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	return unix.MountSetattr(mount, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr)
}

// realSource returns the host path by which the rules recognize the share's files.
func (s Share) realSource() (string, error) {
	if s.Image {
		return "", nil
	}
	if s.Source == "" {
		return "", errors.New("it has no source")
	}
	source, err := filepath.EvalSymlinks(s.Source)
	if err != nil {
		return "", err
	}
	return filepath.Abs(source)
}

// clone returns a new descriptor of a detached mount.
func (s Share) clone() (int, error) {
	if s.Tree != nil {
		defer runtime.KeepAlive(s.Tree)
		return unix.FcntlInt(s.Tree.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	}
	source, err := unix.OpenTree(unix.AT_FDCWD, s.Source, unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, err
	}
	defer unix.Close(source) //nolint:errcheck // It is only a path.
	if s.Mount != 0 && !IsTopOfMount(source, "", s.Mount) {
		return -1, errors.New("it is no longer the mount that it was")
	}
	flags := uint(unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC | unix.AT_EMPTY_PATH)
	if s.Recursive {
		flags |= unix.AT_RECURSIVE
	}
	return unix.OpenTree(source, "", flags)
}

// IsTopOfMount reports whether a path leads to the top of the mount that has this ID in the mount table.
func IsTopOfMount(dirFD int, path string, id int) bool {
	var st unix.Statx_t
	err := unix.Statx(dirFD, path, unix.AT_EMPTY_PATH|unix.AT_NO_AUTOMOUNT, unix.STATX_MNT_ID, &st)
	return err == nil && st.Mnt_id == uint64(id) && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// IsGenerated reports whether the host's kernel generates the files of a filesystem type as they are read. Most such files report
// no size, so a guest's kernel would treat them as empty.
func IsGenerated(filesystem int64) bool {
	return slices.Contains([]int64{
		unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC, unix.DEBUGFS_MAGIC,
		unix.TRACEFS_MAGIC, unix.SECURITYFS_MAGIC,
	}, filesystem)
}

// Remove returns once the server has closed a share. Files that the guest has open in the share become stale.
func (s *Server) Remove(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.overlays.Delete(name)
	return s.ask(Message{Remove: name}, nil)
}

// Save replaces a file's contents with the state that a later server needs to serve the same guest. The guest must be stopped,
// with no request pending. The server keeps working afterwards, even if Save fails.
func (s *Server) Save(to *os.File) error { return s.askWithFile("save", Message{Save: true}, to) }

// Load restores the state that Save wrote. Call it after the shares have been added and settled, and before Attach. If it fails,
// the server can only be closed.
//
// Each saved share is matched to an added share with the same Target and Root. The guest keeps using the saved name, while Remove
// takes the new name. The notices that invalidate the guest's cache are sent before the first reply.
func (s *Server) Load(from *os.File) error {
	return s.askWithFile("restore", Message{Load: true}, from)
}

// SaveImages is like Save, for the shares on the Images channel. It needs a file of its own.
func (s *Server) SaveImages(to *os.File) error {
	return s.askWithFile("save the images of", Message{Save: true, Channel: Images}, to)
}

// LoadImages restores the state that SaveImages wrote. Call it after the images have been added and settled, and before the
// Images channel is attached. If it fails, the server can only be closed.
//
// Each saved image is matched to the first remaining image with the same Target, which must have the same files. The guest keeps
// its whole cache, and keeps using the saved name, while Remove takes the new name.
func (s *Server) LoadImages(from *os.File) error {
	return s.askWithFile("restore the images of", Message{Load: true, Channel: Images}, from)
}

func (s *Server) askWithFile(action string, m Message, file *os.File) error {
	defer runtime.KeepAlive(file)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.ask(m, unix.UnixRights(int(file.Fd()))); err != nil {
		return fmt.Errorf("%s the file server: %w", action, err)
	}
	return nil
}

// ask sends a message and waits for its answer. The caller holds mu.
func (s *Server) ask(m Message, rights []byte) error {
	answer, err := s.exchange(m, rights)
	if answer.Failure != "" {
		return errors.New(answer.Failure)
	}
	return err
}

func (s *Server) exchange(m Message, rights []byte) (Report, error) {
	if err := s.send(m, rights); err != nil {
		return Report{}, err
	}
	answer, answered := <-s.answers
	if !answered {
		<-s.done
		return answer, s.Err()
	}
	return answer, nil
}

// Attach gives the server a connection to the guest. The caller closes its own copy. A later call for the same channel replaces
// the connection, and continues the same stream.
func (s *Server) Attach(ch Channel, conn syscall.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = s.send(Message{Channel: ch}, unix.UnixRights(int(fd))) })
	return errors.Join(closed, err)
}

// PID is the server's process ID.
func (s *Server) PID() int { return s.cmd.Process.Pid }

// Done is closed when the server has exited.
func (s *Server) Done() <-chan struct{} { return s.done }

// Err says how the server ended. It is valid once Done is closed.
func (s *Server) Err() error {
	if lines := s.output.Lines(); len(lines) > 0 {
		return fmt.Errorf("the file server failed: %s", lines[0])
	}
	return fmt.Errorf("the file server ended (%s)", s.cmd.ProcessState)
}

// Kill kills the server. The server buffers no data, so no write that it has answered is lost.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill() // It may have exited.
}

// Close kills the server and waits for it.
func (s *Server) Close() {
	s.Kill()
	<-s.done
	_ = s.control.Close()
}
