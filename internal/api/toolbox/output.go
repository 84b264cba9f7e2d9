package toolbox

import (
	"os"
	"slices"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// output reads one of a command's pipes. Its end cannot be waited for, since the command may have left it to a child.
type output struct {
	pipe   *os.File
	raw    syscall.RawConn
	kind   byte
	limit  int
	stream func(kind byte, data []byte)

	mu     sync.Mutex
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
			n, ended := o.take(fd), o.ended
			o.mu.Unlock()
			if n <= 0 {
				return ended
			}
		}
	})
	return o
}

// take reads once, without waiting. The caller holds o.mu.
func (o *output) take(fd uintptr) int {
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
		if o.kept, o.total = append(o.kept, o.buffer[:n]...), o.total+n; len(o.kept) > 2*o.limit {
			o.kept = append(o.kept[:0], o.kept[len(o.kept)-o.limit:]...)
		}
	}
	return n
}

// soFar takes what is in the pipe now, and returns the end of all that has come.
func (o *output) soFar() (text []byte, cut bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	_ = o.raw.Control(func(fd uintptr) {
		// The last read finds the pipe's end, if that has come.
		for left, _ := unix.IoctlGetInt(int(fd), unix.TIOCINQ); left >= 0; {
			n := o.take(fd)
			if left -= n; n <= 0 {
				return
			}
		}
	})
	return slices.Clone(o.kept[max(0, len(o.kept)-o.limit):]), o.total > o.limit
}

// leave stops reading. A pipe that is still in use gets a reader that stays, or its writers would die of SIGPIPE.
func (o *output) leave() error {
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
