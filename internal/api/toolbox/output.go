package toolbox

import (
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// output reads one of a command's pipes. Nothing waits for EOF, since a background process may keep the pipe open.
type output struct {
	pipe   *os.File
	raw    syscall.RawConn
	kind   byte
	limit  int
	stream func(kind byte, data []byte)

	mu     sync.Mutex // guards the fields below
	buffer [32 << 10]byte
	kept   []byte
	total  int
	ended  bool
}

func startOutput(pipe *os.File, kind byte, limit int, stream func(byte, []byte)) *output {
	o := &output{pipe: pipe, kind: kind, limit: limit, stream: stream}
	o.raw, _ = pipe.SyscallConn()         // It fails only without a file.
	go o.raw.Read(func(fd uintptr) bool { //nolint:errcheck // It ends with the pipe.
		for {
			o.mu.Lock()
			n, ended := o.readOnce(fd), o.ended
			o.mu.Unlock()
			if n <= 0 {
				return ended
			}
		}
	})
	return o
}

// readOnce does not block. The caller holds o.mu.
func (o *output) readOnce(fd uintptr) int {
	if o.ended {
		return 0
	}
	n, err := syscall.Read(int(fd), o.buffer[:])
	switch {
	case n <= 0:
		o.ended = err != syscall.EAGAIN
	case o.stream != nil:
		o.stream(o.kind, o.buffer[:n])
	default:
		o.kept, o.total = append(o.kept, o.buffer[:n]...), o.total+n
		if len(o.kept) > 2*o.limit {
			o.kept = append(o.kept[:0], o.kept[len(o.kept)-o.limit:]...)
		}
	}
	return n
}

// collect reads what is in the pipe now, and returns the last limit bytes of the output.
func (o *output) collect() (text []byte, cut bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	_ = o.raw.Control(func(fd uintptr) {
		// The last read detects EOF, if the pipe has been closed.
		for left, _ := unix.IoctlGetInt(int(fd), unix.TIOCINQ); left >= 0; {
			n := o.readOnce(fd)
			if n <= 0 {
				return
			}
			left -= n
		}
	})
	return slices.Clone(o.kept[max(0, len(o.kept)-o.limit):]), o.total > o.limit
}

// detach stops reading. If the pipe is still open, a new process drains it, so that its writers do not die of SIGPIPE.
func (o *output) detach() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ended {
		return nil
	}
	o.ended = true
	cmd := detached(modeDrain)
	cmd.Stdin = o.pipe
	return cmd.Start()
}
