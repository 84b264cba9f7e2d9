// Package fuserelay mounts a FUSE filesystem in the guest whose server is at the other end of a stream.
//
// The relay owns /dev/fuse, so the mount survives whatever the stream survives. If the server has sent an answer in advance, the
// relay answers the kernel itself.
//
// The agent must never open a regular file of this mount as an os.File. Go would add the file to its poller with a system call
// during which no goroutine runs, and the kernel would wait for the relay to answer: a deadlock.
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

// readAhead is also how much the kernel reads around a page fault. The default is only half of what a request can carry.
const readAhead = fuselink.MaxIO

// ControlDir is where fusectl must be mounted.
const ControlDir = "/sys/fs/fuse/connections"

// Relay is a FUSE mount.
type Relay struct {
	// Device is the st_dev of the mount's files.
	Device uint64

	dir    string
	device *os.File
	raw    syscall.RawConn
	server atomic.Pointer[server]
	// notifying counts the notifications that have arrived but that the kernel has not yet handled.
	notifying atomic.Int64
}

func (r *Relay) controlFile(name string) string {
	return fmt.Sprintf("%s/%d/%s", ControlDir, unix.Minor(r.Device), name)
}

// Drain waits until every request has been answered. The kernel writes back mapped pages in the background, even after their
// process has exited.
func (r *Relay) Drain() {
	r.server.Load().send(nil)
	r.server.Load().sendHolds()
	poll(func() bool {
		// The file cannot seek, so it is reopened. It disappears only with the mount, and then no request is waiting.
		count, err := os.ReadFile(r.controlFile("waiting"))
		return err != nil || string(count) == "0\n"
	})
}

// CatchUp returns once the kernel has handled every notification that the server had queued at the time of the call.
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

// Mount mounts the filesystem without waiting for a server. The kernel's first request waits in the stream.
func Mount(dir string, stream io.ReadWriter) (*Relay, error) { return mount(dir, stream, 0) }

// MountReadOnly is like Mount. It also keeps the kernel from asking for a file's access time after each read.
func MountReadOnly(dir string, stream io.ReadWriter) (*Relay, error) {
	return mount(dir, stream, unix.MS_RDONLY)
}

func mount(dir string, stream io.ReadWriter, flags uintptr) (*Relay, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/fuse: %w", err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d", fd, fuselink.MaxIO)
	var top unix.Statx_t
	if err = unix.Mount("agentvm", dir, "fuse", flags, options); err == nil {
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
	// If this fails, programs only take more requests to load.
	_ = os.WriteFile(fmt.Sprintf("/sys/class/bdi/%d:%d/read_ahead_kb", top.Dev_major, top.Dev_minor), []byte(strconv.Itoa(readAhead>>10)), 0)
	r.SwitchServer(stream)
	go r.sendRequests()
	return r, nil
}

// SwitchServer moves to another stream, whose server has restored the previous server's state. No request may be pending.
func (r *Relay) SwitchServer(stream io.ReadWriter) {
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
		r.deliver(next)
		if r.server.Load() == next {
			_ = r.device.Close() // This fails all requests, which would otherwise wait for ever.
		}
	}()
}

// Unmount aborts the mount, so that every use of its files fails, wherever they are bind-mounted.
func (r *Relay) Unmount() error {
	return errors.Join(os.WriteFile(r.controlFile("abort"), []byte("1"), 0), unix.Unmount(r.dir, unix.MNT_DETACH))
}

// write sends a reply to the kernel. It bypasses os.File, whose lock would make a reply wait for a notification. Errors are
// ignored, because the kernel refuses messages about anything that it no longer waits for or caches.
func (r *Relay) write(reply []byte) {
	_ = r.raw.Control(func(fd uintptr) { _, _ = quiet.Write(fd, reply) })
}

// notify is like write, for a notification, which may block.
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
			order.PutUint32(request.Body()[8:], readAhead) // The kernel uses the lesser of its setting and the reply.
		}
		switch opcode := request.Opcode(); {
		case opcode == fuselink.Barrier:
			r.afterNotifications(to, fuselink.AppendHeader(nil, 0, 0, request.Unique()))
		case opcode == fuselink.Forget, opcode == fuselink.BatchForget:
			to.delay(request)
		case !to.answers.answer(request, r.write):
			to.send(request)
			sent++
			if sent%requestsPerHolds == 0 {
				to.sendHolds()
			}
		}
	}
}

// afterNotifications queues a message for the kernel behind the notifications that have arrived so far.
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
			s.answers.apply(kind, node, rest)
		case order.Uint64(message[8:]) == 0:
			r.afterNotifications(s, slices.Clone(message))
		case int32(order.Uint32(message[4:])) == -int32(unix.ESTALE):
			s.answers.clear() // The kernel now repeats every lookup in the path, and must see a change whose notice is still to come.
			fallthrough
		default:
			r.write(message)
		}
	}
}
