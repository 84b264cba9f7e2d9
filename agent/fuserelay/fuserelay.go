// Package fuserelay mounts a FUSE filesystem in the guest whose server is at the other end of a stream.
//
// The relay owns /dev/fuse, so the mount lives through anything that the stream lives through.
package fuserelay

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
)

// replyHeader is the size of fuse_out_header: a length, a status, and the request's number.
const replyHeader = 16

const controlDir = "/sys/fs/fuse/connections"

// Relay is the guest's first FUSE mount.
type Relay struct {
	waiting string // the file that has the kernel's count of its unanswered requests
}

// Settle waits until no request is unanswered. Pages that were written through a mapping go out in the background,
// also after their process has exited.
func (r *Relay) Settle() {
	for pause := time.Millisecond; ; pause = min(2*pause, 20*time.Millisecond) {
		// The file cannot seek. It goes only with the mount, and then nothing is waiting.
		if count, err := os.ReadFile(r.waiting); err != nil || string(count) == "0\n" {
			return
		}
		time.Sleep(pause)
	}
}

// Mount returns at once. The kernel's first request waits in the stream until a server reads it.
func Mount(dir string, server io.ReadWriter) (*Relay, error) {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open /dev/fuse: %w", err)
	}
	options := fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read=%d", fd, wire.MaxFileIO)
	if err := unix.Mount("agentvm", dir, "fuse", 0, options); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	device := os.NewFile(uintptr(fd), "/dev/fuse")
	go sendRequests(device, server)
	go func() {
		deliver(server, fd)
		_ = device.Close() // This fails every request, which would otherwise wait for ever.
	}()
	if err := unix.Mount("fusectl", controlDir, "fusectl", 0, ""); err != nil {
		return nil, err
	}
	paths, _ := filepath.Glob(controlDir + "/*/waiting") // The pattern is valid.
	if len(paths) != 1 {
		return nil, fmt.Errorf("the kernel has %d FUSE connections", len(paths))
	}
	return &Relay{paths[0]}, nil
}

func sendRequests(device io.Reader, server io.Writer) {
	buf := make([]byte, wire.MaxFileMessage)
	for {
		n, err := device.Read(buf)
		if err != nil {
			return
		}
		if _, err := server.Write(buf[:n]); err != nil {
			return
		}
	}
}

// deliver writes to the descriptor directly, because an os.File would make a reply wait for a notification.
func deliver(server io.Reader, device int) {
	// The kernel refuses a message about something that it no longer waits for or caches, which is no fault.
	write := func(message []byte) { _, _ = unix.Write(device, message) }
	notifications := backlog{handle: write}
	from := bufio.NewReader(server)
	buf := make([]byte, wire.MaxFileMessage)
	for {
		message, err := wire.ReadFileMessage(from, buf, replyHeader)
		switch {
		case err != nil:
			return
		case binary.NativeEndian.Uint64(message[8:]) == 0:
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
