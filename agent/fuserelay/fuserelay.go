// Package fuserelay mounts a FUSE filesystem in the guest whose server is at the other end of a stream.
//
// The relay owns /dev/fuse, so the mount lives through anything that the stream lives through. It answers
// the kernel by itself where the server has sent the answer in advance.
//
// The agent may not have a regular file of the mount as an os.File. Go would ask the kernel whether that can be polled, with a call
// during which no goroutine runs, and the kernel would ask the relay.
package fuserelay

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/agent/quiet"
	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// readAhead is also how much the kernel reads around a page fault. Its default is half of what one request can carry.
const readAhead = fuselink.MaxIO

// ControlDir is where fusectl must be mounted.
const ControlDir = "/sys/fs/fuse/connections"

// Relay is a FUSE mount.
type Relay struct {
	// Device is the number that its files have in stat.
	Device uint64

	dir    string
	device *os.File
	raw    syscall.RawConn
	server atomic.Pointer[server]
	// notifying counts the notifications that have come and have not been handled.
	notifying atomic.Int64
}

func (r *Relay) controlFile(name string) string {
	return fmt.Sprintf("%s/%d/%s", ControlDir, unix.Minor(r.Device), name)
}

// Settle waits until no request is unanswered. Pages that were written through a mapping go out in the background,
// also after their process has exited.
func (r *Relay) Settle() {
	r.server.Load().sendHolds()
	poll(func() bool {
		// The file cannot seek. It goes only with the mount, and then nothing is waiting.
		count, err := os.ReadFile(r.controlFile("waiting"))
		return err != nil || string(count) == "0\n"
	})
}

// CatchUp returns once the kernel has heard all that the server had to tell when it was called.
func (r *Relay) CatchUp() error {
	err := unix.Statfs(r.dir, new(unix.Statfs_t))
	poll(func() bool { return r.notifying.Load() == 0 })
	return err
}

func poll(done func() bool) {
	for pause := time.Millisecond; !done(); pause = min(2*pause, 20*time.Millisecond) {
		time.Sleep(pause)
	}
}

// Mount returns at once. The kernel's first request waits in the stream until a server reads it.
func Mount(dir string, stream io.ReadWriter) (*Relay, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/fuse: %w", err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d", fd, fuselink.MaxIO)
	var top unix.Statx_t
	if err = unix.Mount("agentvm", dir, "fuse", 0, options); err == nil {
		err = unix.Statx(unix.AT_FDCWD, dir, unix.AT_STATX_DONT_SYNC, 0, &top)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	r := &Relay{Device: unix.Mkdev(top.Dev_major, top.Dev_minor), dir: dir, device: os.NewFile(uintptr(fd), "/dev/fuse")}
	if r.raw, err = r.device.SyscallConn(); err != nil {
		return nil, errors.Join(err, r.device.Close())
	}
	// Without it, programs take more requests to load.
	_ = os.WriteFile(fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", top.Dev_major, top.Dev_minor), []byte(strconv.Itoa(readAhead>>10)), 0)
	r.Continue(stream)
	go r.sendRequests()
	return r, nil
}

// Continue moves to another stream, whose server knows all that the last one did. No request may be unanswered.
func (r *Relay) Continue(stream io.ReadWriter) {
	next := newServer(stream, func(node, references uint64) { r.server.Load().forgets.add(forgotten{node, references}) })
	next.notifications.handle = func(messages [][]byte) {
		for _, message := range messages {
			r.notify(message)
			r.notifying.Add(-1)
		}
	}
	if last := r.server.Swap(next); last != nil {
		last.answers.clear()
	}
	go func() {
		if r.deliver(next); r.server.Load() == next {
			_ = r.device.Close() // This fails every request, which would otherwise wait for ever.
		}
	}()
}

// Unmount makes every use of the mount's files fail, wherever they are bound.
func (r *Relay) Unmount() error {
	return errors.Join(os.WriteFile(r.controlFile("abort"), []byte("1"), 0), unix.Unmount(r.dir, unix.MNT_DETACH))
}

// write and notify go to the descriptor directly, because an os.File would make a reply wait for a notification. The kernel
// refuses a message about something that it no longer waits for or caches, which is no fault.
func (r *Relay) write(reply []byte) {
	_ = r.raw.Control(func(fd uintptr) { _, _ = quiet.Write(fd, reply) })
}

// notify may block.
func (r *Relay) notify(message []byte) {
	_ = r.raw.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), message) })
}

func (r *Relay) sendRequests() {
	buf := make([]byte, fuselink.MaxMessage)
	for sent := 0; ; {
		n, err := quiet.File{Raw: r.raw}.Read(buf)
		if err != nil {
			return
		}
		request, to := fuselink.Request(buf[:n]), r.server.Load()
		if request.Opcode() == fuselink.Init {
			request.AskForAdvances()
			order.PutUint32(request.Body()[8:], readAhead) // The kernel keeps the lesser of its setting and the reply.
		}
		if request.Opcode() == fuselink.Barrier {
			r.afterNotifications(to, fuselink.AppendHeader(nil, 0, 0, request.Unique()))
		} else if !to.answers.answer(request, r.write) {
			to.send(request)
			if sent++; sent%requestsPerHolds == 0 {
				to.sendHolds()
			}
		}
	}
}

// afterNotifications gives the kernel a message once it has handled the notifications that have come so far.
func (r *Relay) afterNotifications(s *server, message []byte) {
	r.notifying.Add(1)
	s.notifications.add(message)
}

func (r *Relay) deliver(s *server) {
	from := bufio.NewReader(s.stream)
	buf := make([]byte, fuselink.MaxMessage)
	for {
		message, err := fuselink.ReadMessage(from, buf, fuselink.ReplyHeader)
		if err != nil {
			return
		}
		switch kind, node, rest, ok := fuselink.ParseAdvance(message); {
		case ok:
			s.answers.take(kind, node, rest)
		case order.Uint64(message[8:]) == 0:
			r.afterNotifications(s, slices.Clone(message))
		case int32(order.Uint32(message[4:])) == -int32(unix.ESTALE):
			s.answers.clear() // The kernel looks the whole path up again, and must hear of a change whose notice is yet to come.
			fallthrough
		default:
			r.write(message)
		}
	}
}
