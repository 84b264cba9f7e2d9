// Package share is the shim's side of live shares: it starts a VM's file server and hands it mounts.
package share

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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
	// Target is where the container has it.
	Target string
	// Container names the one whose Target that is.
	Container string
	// Common marks a share that a pod's containers use in place of their own. No protected path is looked for in it:
	// their own shares lead to the same files.
	Common   bool
	ReadOnly bool
	// Recursive includes the mounts below Source.
	Recursive bool
	// Mount, unless it is zero, is the ID of the mount whose top Source must be.
	Mount int
	// Covers are the container's other mounts in this share.
	Covers []Cover
	// Provided marks a file that agentvm itself gives the container, which no policy hides.
	Provided bool
	// RealTarget is Target without links, once Covers has been filled in.
	RealTarget string `json:"-"`
	// Owners is set for an ID-mapped mount.
	Owners *Owners `json:"-"`
}

// Options is what a file server is started from.
type Options struct {
	Binary string
	// UID is the server's own user, whose inotify quota no other process shares.
	UID int
	// GuestMemory bounds how many files an honest guest can remember.
	GuestMemory int64
	// Launch starts a command in the sandbox's cgroup.
	Launch func(*exec.Cmd) error
	// UserNamespace makes one with the mappings, each as CONTAINER:HOST:SIZE[,…].
	UserNamespace func(uids, gids string) (*os.File, error)
	// OnDenial, if set, hears of refused requests, one at a time. Those that it cannot keep up with are dropped.
	OnDenial func(Denial)
}

// Overhead is the most memory that the server of a guest needs. It keeps a node for each inode in the guest's
// cache, at a quarter of the guest's own cost.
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
	answers chan Report // closed when the server has said its last

	mu    sync.Mutex // held from a message to its answer
	rules Rules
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
		Env: lean.Env(1), // It takes a second CPU when it is busy.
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

// maxWaitingDenials bounds those that OnDenial has yet to hear of.
const maxWaitingDenials = 256

// listen reads reports until the server has gone. It waits for nothing else, so no denial holds up an answer.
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
			offer(denials, *r.Denial)
		default:
			offer(s.answers, r)
		}
	}
}

func offer[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

// Add gives the server a private copy of the mount at a share's source, to serve from the next Enforce or Settle on.
// It can reach nothing above that, and the host's kernel enforces ReadOnly. Where a writable share has the same files
// at that place, the server does.
func (s *Server) Add(share Share) error {
	fd, err := share.clone()
	if err != nil {
		return fmt.Errorf("share %s: %w", share.Source, err)
	}
	defer unix.Close(fd) //nolint:errcheck // The server has its own copy.
	attr := unix.MountAttr{
		Attr_set:    unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NOEXEC,
		Propagation: unix.MS_PRIVATE,
	}
	if share.ReadOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr); err != nil {
		return fmt.Errorf("restrict the share of %s (the host needs Linux 5.12 or later): %w", share.Source, err)
	}
	if err := s.mapOwners(fd, share.Owners); err != nil {
		return fmt.Errorf("map the owners of %s, which its filesystem must support: %w", share.Source, err)
	}
	source, err := filepath.EvalSymlinks(share.Source)
	if err == nil {
		source, err = filepath.Abs(source)
	}
	if err != nil {
		return fmt.Errorf("share %s: %w", share.Source, err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.send(Message{Share: &share, RealSource: source}, unix.UnixRights(fd))
}

func (s Share) clone() (int, error) {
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

// IsTopOfMount reports whether a path leads to the top of the mount with an ID from the mount table.
func IsTopOfMount(dirFD int, path string, id int) bool {
	var st unix.Statx_t
	err := unix.Statx(dirFD, path, unix.AT_EMPTY_PATH|unix.AT_NO_AUTOMOUNT, unix.STATX_MNT_ID, &st)
	return err == nil && st.Mnt_id == uint64(id) && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// Remove returns once the server has let go of a share. What the guest has open in it becomes stale.
func (s *Server) Remove(name string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ask(Message{Remove: name}, nil)
}

// ask sends a message and waits for its answer. The caller holds mu.
func (s *Server) ask(m Message, rights []byte) error {
	if err := s.send(m, rights); err != nil {
		return err
	}
	answer, answered := <-s.answers
	if !answered {
		<-s.done
		return s.Err()
	}
	if answer.Failure != "" {
		return errors.New(answer.Failure)
	}
	return nil
}

// Attach gives the server a connection to the guest's wire.FilesChannel. The caller closes its own copy. A later
// connection replaces it, and carries on the same stream.
func (s *Server) Attach(conn syscall.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = s.send(Message{}, unix.UnixRights(int(fd))) })
	return errors.Join(closed, err)
}

func (s *Server) send(m Message, rights []byte) error {
	err := send(int(s.control.Fd()), m, rights)
	if errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) {
		<-s.done
		return s.Err()
	}
	return err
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

// Kill ends the server. It buffers no data, so every write that it answered is kept.
func (s *Server) Kill() {
	_ = s.cmd.Process.Kill() // It may have exited.
}

// Close kills the server and waits for it.
func (s *Server) Close() {
	s.Kill()
	<-s.done
	_ = s.control.Close()
}
