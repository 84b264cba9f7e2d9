package fileserver

import (
	"bytes"
	"encoding/binary"
	"time"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// advanceState tracks the answers about a node that were sent to the guest's relay in advance. Only what the kernel could cache
// for longTimeout is sent, so the events that invalidate the kernel's cache also revoke these answers.
type advanceState struct {
	held bool // the relay may still hold an answer
	// version counts changes to the node, so that data read without the lock can be checked before it is sent.
	version uint32
	// dataSent is set once the guest has been sent the start of the node's data.
	dataSent bool
}

// post queues a message to go out before the next reply or notice. The caller holds fs.mu, which orders the messages.
func (fs *filesystem) post(kind fuselink.Advance, id uint64, rest []byte) {
	fs.outbox = kind.Append(fs.outbox, id, rest)
}

func (fs *filesystem) takeOutbox() (messages []byte) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	messages, fs.outbox = fs.outbox, nil
	return messages
}

func (fs *filesystem) advance(kind fuselink.Advance, n *node, rest []byte) {
	n.advance.held = true
	fs.post(kind, n.id, rest)
}

// revoke withdraws the answers about a node. It must follow every change to the node.
func (fs *filesystem) revoke(n *node) {
	n.advance.version++
	if n.advance.held {
		n.advance.held = false
		fs.post(fuselink.Revoke, n.id, nil)
	}
}

// mayAdvance reports whether the server would see every change to n. It may miss a change made through another hard link.
func (fs *filesystem) mayAdvance(n *node, st *unix.Statx_t) bool {
	return fs.immutable || n.writing == 0 && (n.isDir() || st.Nlink == 1) && fs.attrTimeout(n, st) == longTimeout
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// anticipate posts answers to the requests that the guest's kernel is likely to send after this completed request.
func (fs *filesystem) anticipate(request fuselink.Request, reply []byte) {
	opcode, body := request.Opcode(), request.Body()
	if status := -int32(binary.NativeEndian.Uint32(reply[4:])); status != 0 {
		if opcode == fuselink.GetXattr && bytes.HasSuffix(body, []byte(fuselink.CapabilityXattr+"\x00")) {
			fs.ifAdvanceable(request.Node(), fs.advanceCapabilities) // Each exec asks again.
		}
		return
	}
	atStart := firstNumber(body[min(8, len(body)):]) == 0 // a READ or WRITE at offset 0
	found := firstNumber(reply[fuselink.ReplyHeader:])    // the node that a LOOKUP or CREATE returned
	var wanted []*node
	switch opcode {
	case fuselink.Init:
		fs.mu.Lock()
		var top fuse.AttrOut
		fs.fillShareListAttr(&top)
		fs.post(fuselink.Attributes, fuse.FUSE_ROOT_ID, bytesOf(&top))
		fs.unlock()
	case fuselink.Lookup:
		fs.inRoot(request.Node(), fs.noteLookup)
		fs.inRoot(found, func(n *node) { wanted = fs.noteFound(n) })
	case fuselink.ReadDir, fuselink.ReadDirPlus:
		fs.inRoot(request.Node(), fs.noteListing)
		fs.ifAdvanceable(request.Node(), fs.advanceAttributes)
	case fuselink.Read, fuselink.Readlink:
		// A read invalidates the cached access time, so the next stat would need a request.
		fs.ifAdvanceable(request.Node(), func(n *node, fd int, st *unix.Statx_t) {
			fs.advanceAttributes(n, fd, st)
			if opcode == fuselink.Read && atStart {
				if st.Mode&0o111 != 0 {
					fs.advanceCapabilities(n, fd, st)
				}
				wanted = fs.noteRead(n, st, len(reply)-fuselink.ReplyHeader)
			}
		})
	case fuselink.Hold:
		wanted = fs.advanceOnOpen(request)
	case fuselink.SetLock:
		// The kernel invalidates its cache of a file when it acquires a lock on the file. Earlier answers may be stale
		// without an event, for example if the host has since made a hard link and written through it.
		const typeField = 32
		if len(body) >= typeField+4 && binary.NativeEndian.Uint32(body[typeField:]) != unix.F_UNLCK {
			fs.with(request.Node(), func(n *node) error {
				fs.revoke(n)
				return nil
			})
			fs.ifAdvanceable(request.Node(), fs.advanceAttributes)
		}
	case fuselink.Create:
		fs.ifAdvanceable(found, fs.advanceCapabilities)
		fallthrough
	case fuselink.Mkdir, fuselink.Mknod, fuselink.Symlink, fuselink.Link, fuselink.Unlink, fuselink.Rmdir, fuselink.Rename, fuselink.Rename2:
		// The kernel invalidates the directory's attributes, and needs them again for the next permission check.
		fs.ifAdvanceable(request.Node(), fs.advanceAttributes)
	case fuselink.Write:
		// A write invalidates the cached size and times, and git, for example, asks for them after it has written a file.
		if atStart {
			fs.ifAdvanceable(request.Node(), func(n *node, fd int, st *unix.Statx_t) {
				fs.advanceAttributes(n, fd, st)
				fs.advanceCapabilities(n, fd, st)
			})
		}
	case fuselink.SetAttr:
		fs.ifAdvanceable(request.Node(), fs.advanceCapabilities)
	}
	for _, n := range wanted {
		fs.advanceData(n)
	}
}

// firstNumber decodes the 64-bit number at the start of a message, or returns 0 if the message is too short.
func firstNumber(message []byte) uint64 {
	if len(message) < 8 {
		return 0
	}
	return binary.NativeEndian.Uint64(message)
}

// ifAdvanceable calls advance if answers about a node may be sent. Errors are dropped: the guest's own request reports them.
func (fs *filesystem) ifAdvanceable(id uint64, advance func(n *node, fd int, st *unix.Statx_t)) {
	fs.withFD(id, func(n *node, fd int) error {
		st, err := fs.stat(n, fd)
		if err == nil && fs.mayAdvance(n, st) {
			advance(n, fd, st)
		}
		return err
	})
}

func (fs *filesystem) advanceAttributes(n *node, _ int, st *unix.Statx_t) {
	var out fuse.AttrOut
	fs.fillAttr(n, st, &out)
	fs.advance(fuselink.Attributes, n, bytesOf(&out))
}

// advanceAbsence saves the second lookup of a missing name. The kernel ignores its cache before an exclusive create, a mkdir or a
// rename, each of which the host checks again. The lookup of a hidden name always reaches the server, which reports it.
func (fs *filesystem) advanceAbsence(dir *node, name string, timeout time.Duration) {
	if fs.advancing && timeout == longTimeout && !fs.mayHide(dir, name) {
		fs.advance(fuselink.Absent, dir, []byte(name))
	}
}

func (fs *filesystem) advanceCapabilities(n *node, fd int, _ *unix.Statx_t) {
	if _, err := unix.Getxattr(fs.path(fd), fuselink.CapabilityXattr, nil); err == unix.ENODATA {
		fs.advance(fuselink.NoCapabilities, n, nil)
	}
}
