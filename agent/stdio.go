package agent

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// stdio connects one process to its streams, through pipes or a terminal.
type stdio struct {
	link     *link
	channels [3]uint32

	child     [3]*os.File       // what the process inherits; nil means /dev/null
	ours      [3]*os.File       // the agent's ends
	console   *net.UnixListener // where crun sends the terminal that it has created
	terminal  *os.File
	outputs   [3]*output
	endpoints [3]*endpoint // nil where the process has /dev/null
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

// connect starts copying, once crun has created the process.
func (s *stdio) connect(b barrier) error {
	closeAll(s.child[:2]...) // Standard error stays open until flush, which may add a message.
	if s.console != nil {
		terminal, err := receiveTerminal(s.console)
		if err != nil {
			return fmt.Errorf("receive the terminal: %w", err)
		}
		s.terminal, s.ours = terminal, [3]*os.File{terminal, terminal}
		// Reading a terminal fails while its peer is closed, and the process may close the peer and reopen it later.
		if s.child[0], err = openPeer(terminal); err != nil {
			return fmt.Errorf("hold the terminal: %w", err)
		}
	}
	for fd, file := range s.ours {
		if file != nil {
			s.endpoints[fd] = newEndpoint()
		}
	}
	s.attach(s.channels)
	for fd, file := range s.ours {
		switch {
		case file == nil:
		case fd == 0:
			go s.feed(file, s.endpoints[fd])
		default:
			s.outputs[fd] = startOutput(file, s.endpoints[fd], file == s.terminal, b)
		}
	}
	return nil
}

// flush is called once the process has exited. It adds a message to the process's errors, and returns the size of each output.
func (s *stdio) flush(message string) (stdout, stderr uint64) {
	defer closeAll(s.child[2])
	if s.terminal != nil {
		return s.outputs[1].flush(strings.ReplaceAll(message, "\n", "\r\n")), 0
	}
	return s.outputs[1].flush(""), s.outputs[2].flush(message)
}

func channelsOf(spec *wire.Stdio) [3]uint32 {
	return [3]uint32{spec.GetStdin(), spec.GetStdout(), spec.GetStderr()}
}

// attach switches the process to other streams. On channel 0, output is discarded and input waits.
func (s *stdio) attach(channels [3]uint32) {
	for fd, e := range s.endpoints {
		switch {
		case e == nil:
		case channels[fd] == 0:
			e.attach(nil)
		default:
			e.attach(s.link.stream(channels[fd]))
		}
	}
}

func (s *stdio) feed(stdin *os.File, from io.Reader) {
	_, _ = io.Copy(stdin, from) // A process need not read all of its input.
	// Closing a terminal would hang it up, and runc leaves it open.
	if stdin != s.terminal {
		closeAll(stdin)
	}
}

func (s *stdio) resize(columns, rows uint32) error {
	if s.terminal == nil {
		return nil
	}
	return withFD(s.terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(columns), Row: uint16(rows)})
	})
}

// withFD calls use with a file's descriptor, which cannot be closed meanwhile.
func withFD(file *os.File, use func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = use(int(fd)) })
	return errors.Join(closed, err)
}

func (s *stdio) close() {
	if s.endpoints[0] != nil {
		s.endpoints[0].closeRead()
	}
	closeAll(s.child[:]...)
	closeAll(s.ours[:]...)
	if s.console != nil {
		_ = s.console.Close()
	}
}

func openPeer(terminal *os.File) (peer *os.File, err error) {
	err = withFD(terminal, func(master int) error {
		fd, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if errno != 0 {
			return errno
		}
		peer = os.NewFile(fd, "terminal")
		return nil
	})
	return peer, err
}

// closeAll closes files that buffer nothing in the agent. Any of them may be nil or already closed.
func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// receiveTerminal receives the descriptor that crun sent before it exited.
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
