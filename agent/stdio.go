package agent

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// stdio joins one process to its streams, through pipes or a terminal.
type stdio struct {
	link     *link
	channels [3]uint32

	child    [3]*os.File       // what the process inherits; nil means /dev/null
	ours     [3]*os.File       // the other ends
	console  *net.UnixListener // where crun sends the terminal that it made
	terminal *os.File
	outputs  [3]*output
	joints   [3]*joint // nil where the process has /dev/null
}

func newStdio(link *link, spec *wire.Stdio, socketPath string) (*stdio, error) {
	s := &stdio{link: link, channels: channelsOf(spec)}
	if spec.GetTerminal() {
		var err error
		s.console, err = net.ListenUnix("unix", &net.UnixAddr{Name: socketPath})
		return s, err
	}
	for fd, channel := range s.channels {
		if channel == 0 {
			continue
		}
		r, w, err := os.Pipe()
		if err != nil {
			s.close()
			return nil, err
		}
		if fd == 0 {
			r, w = w, r
		}
		s.ours[fd], s.child[fd] = r, w
	}
	return s, nil
}

// connect starts copying, once crun has made the process.
func (s *stdio) connect() error {
	closeAll(s.child[:]...)
	if s.console != nil {
		terminal, err := receiveTerminal(s.console)
		if err != nil {
			return fmt.Errorf("receive the terminal: %w", err)
		}
		s.terminal, s.ours = terminal, [3]*os.File{terminal, terminal}
		// Reading a terminal fails while nothing has its other side open, and the process may open that again.
		if s.child[0], err = openPeer(terminal); err != nil {
			return fmt.Errorf("hold the terminal: %w", err)
		}
	}
	for fd, file := range s.ours {
		if file != nil {
			s.joints[fd] = newJoint()
		}
	}
	s.join(s.channels)
	for fd, file := range s.ours {
		switch {
		case file == nil:
		case fd == 0:
			go s.feed(file, s.joints[fd])
		default:
			s.outputs[fd] = startOutput(file, s.joints[fd], file == s.terminal)
		}
	}
	return nil
}

func channelsOf(spec *wire.Stdio) [3]uint32 {
	return [3]uint32{spec.GetStdin(), spec.GetStdout(), spec.GetStderr()}
}

// join moves the process to other streams. Where it has none, its output is dropped and its input waits.
func (s *stdio) join(channels [3]uint32) {
	for fd, j := range s.joints {
		switch {
		case j == nil:
		case channels[fd] == 0:
			j.join(nil)
		default:
			j.join(s.link.stream(channels[fd]))
		}
	}
}

func (s *stdio) feed(stdin *os.File, from io.Reader) {
	_, _ = io.Copy(stdin, from) // A process need not read all of its input.
	// Closing a terminal would hang it up, where runc leaves it open.
	if stdin != s.terminal {
		closeAll(stdin)
	}
}

func (s *stdio) resize(columns, rows uint32) error {
	if s.terminal == nil {
		return nil
	}
	raw, err := s.terminal.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(columns), Row: uint16(rows)})
	})
	return errors.Join(closed, err)
}

func (s *stdio) close() {
	if s.joints[0] != nil {
		s.joints[0].end()
	}
	closeAll(s.child[:]...)
	closeAll(s.ours[:]...)
	if s.console != nil {
		_ = s.console.Close()
	}
}

func openPeer(terminal *os.File) (peer *os.File, err error) {
	raw, err := terminal.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(master uintptr) {
		fd, _, errno := unix.Syscall(unix.SYS_IOCTL, master, unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if peer = os.NewFile(fd, "terminal"); errno != 0 {
			peer, err = nil, errno
		}
	})
	return peer, errors.Join(closed, err)
}

// closeAll closes pipes and terminals, which buffer nothing on our side. Some may be nil or closed already.
func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// receiveTerminal takes the descriptor that crun sent before it exited.
func receiveTerminal(listener *net.UnixListener) (*os.File, error) {
	defer listener.Close() //nolint:errcheck // It has served its one connection.
	if err := listener.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		return nil, err
	}
	conn, err := listener.AcceptUnix()
	if err != nil {
		return nil, err
	}
	defer conn.Close() //nolint:errcheck // It is only read.
	oob := make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(make([]byte, 256), oob)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(oob[:n])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("no descriptor came"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fds[0], true); err != nil {
		return nil, errors.Join(err, unix.Close(fds[0]))
	}
	return os.NewFile(uintptr(fds[0]), "terminal"), nil
}
