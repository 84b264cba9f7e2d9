// Package fuserelay mounts a FUSE filesystem in the guest whose server is at the other end of a stream.
//
// The relay owns /dev/fuse, so the mount lives through anything that the stream lives through.
package fuserelay

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// replyHeader is the size of fuse_out_header: a length, a status, and the request's number.
const replyHeader = 16

// ControlDir is where fusectl must be mounted.
const ControlDir = "/sys/fs/fuse/connections"

// Relay is a FUSE mount.
type Relay struct {
	// Device is the number that its files have in stat.
	Device uint64

	dir    string
	device *os.File
	server atomic.Pointer[io.ReadWriter]
	// notifying counts the notifications that have come and have not been handled.
	notifying atomic.Int64
}

func (r *Relay) controlFile(name string) string {
	return fmt.Sprintf("%s/%d/%s", ControlDir, unix.Minor(r.Device), name)
}

// Settle waits until no request is unanswered. Pages that were written through a mapping go out in the background,
// also after their process has exited.
func (r *Relay) Settle() {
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
func Mount(dir string, server io.ReadWriter) (*Relay, error) {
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
	r.Continue(server)
	go r.sendRequests()
	return r, nil
}

// Continue moves to another stream, whose server knows all that the last one did. No request may be unanswered.
func (r *Relay) Continue(server io.ReadWriter) {
	r.server.Store(&server)
	go func() {
		if r.deliver(server); r.server.Load() == &server {
			_ = r.device.Close() // This fails every request, which would otherwise wait for ever.
		}
	}()
}

// Unmount makes every use of the mount's files fail, wherever they are bound.
func (r *Relay) Unmount() error {
	return errors.Join(os.WriteFile(r.controlFile("abort"), []byte("1"), 0), unix.Unmount(r.dir, unix.MNT_DETACH))
}

func (r *Relay) sendRequests() {
	buf := make([]byte, fuselink.MaxMessage)
	for {
		n, err := r.device.Read(buf)
		if err != nil {
			return
		}
		_, _ = (*r.server.Load()).Write(buf[:n]) // deliver sees the same failure.
	}
}

// deliver writes to the descriptor directly, because an os.File would make a reply wait for a notification.
func (r *Relay) deliver(server io.Reader) {
	raw, err := r.device.SyscallConn()
	if err != nil {
		return
	}
	// The kernel refuses a message about something that it no longer waits for or caches, which is no fault.
	write := func(message []byte) { _ = raw.Control(func(fd uintptr) { _, _ = unix.Write(int(fd), message) }) }
	notifications := backlog{handle: func(message []byte) {
		write(message)
		r.notifying.Add(-1)
	}}
	from := bufio.NewReader(server)
	buf := make([]byte, fuselink.MaxMessage)
	for {
		message, err := fuselink.ReadMessage(from, buf, replyHeader)
		switch {
		case err != nil:
			return
		case binary.NativeEndian.Uint64(message[8:]) == 0:
			r.notifying.Add(1)
			notifications.add(append([]byte(nil), message...))
		default:
			write(message)
		}
	}
}

// backlog handles messages in order and in the background. A notification takes locks in the kernel that a
// process may hold until its reply comes, so replies must be able to overtake it.
type backlog struct {
	handle func([]byte)

	mu      sync.Mutex
	waiting [][]byte
	running bool
}

func (b *backlog) add(message []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiting = append(b.waiting, message)
	if !b.running {
		b.running = true
		go b.run()
	}
}

func (b *backlog) run() {
	for {
		b.mu.Lock()
		batch := b.waiting
		b.waiting, b.running = nil, len(batch) > 0
		b.mu.Unlock()
		if len(batch) == 0 {
			return
		}
		for _, message := range batch {
			b.handle(message)
		}
	}
}
