package fileserver

import (
	"bytes"
	"encoding/binary"
	"unsafe"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// advanced is what the guest's relay may hold about a node. It is sent only what the kernel could cache for longTimeout,
// so the events that outdate the kernel's cache also revoke these answers.
type advanced struct {
	held bool
	// version counts the node's changes, for data that is read without the lock.
	version uint32
	// read is set once the guest has been sent the start of the node's data.
	read bool
}

// post queues a message, which goes out ahead of the next reply or notice. The lock puts these in order.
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
	n.advanced.held = true
	fs.post(kind, n.id, rest)
}

// revoke follows any change to a node.
func (fs *filesystem) revoke(n *node) {
	if n.advanced.version++; n.advanced.held {
		n.advanced.held = false
		fs.post(fuselink.Revoke, n.id, nil)
	}
}

// mayAdvance reports whether every change to n would be seen. One through another of its names might not be.
func (fs *filesystem) mayAdvance(n *node, st *unix.Statx_t) bool {
	return n.writing == 0 && (n.isDir() || st.Nlink == 1) && fs.attrTimeout(n, st) == longTimeout
}

func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

// anticipate posts the answers to what the guest's kernel is likely to ask after a request that has been carried out.
func (fs *filesystem) anticipate(request fuselink.Request, reply []byte) {
	opcode, body := request.Opcode(), request.Body()
	if status := -int32(binary.NativeEndian.Uint32(reply[4:])); status != 0 {
		if opcode == fuselink.GetXattr && bytes.HasSuffix(body, []byte(fuselink.CapabilityXattr+"\x00")) {
			fs.ahead(request.Node(), fs.advanceCapabilities) // Each exec asks again.
		}
		return
	}
	atStart := firstNumber(body[min(8, len(body)):]) == 0 // of a READ or a WRITE
	found := firstNumber(reply[fuselink.ReplyHeader:])    // by a LOOKUP or a CREATE
	var wanted []*node
	switch opcode {
	case fuselink.Init:
		fs.mu.Lock()
		var top fuse.AttrOut
		describeTop(&top)
		fs.post(fuselink.Attributes, fuse.FUSE_ROOT_ID, bytesOf(&top))
		fs.unlock()
	case fuselink.Lookup:
		fs.inRoot(request.Node(), fs.noteLookup)
		fs.inRoot(found, func(n *node) { wanted = fs.noteFound(n) })
	case fuselink.ReadDir, fuselink.ReadDirPlus:
		fs.inRoot(request.Node(), fs.noteListing)
		fs.ahead(request.Node(), fs.advanceAttributes)
	case fuselink.Read, fuselink.Readlink:
		// The kernel now distrusts the access time, so the next stat would ask.
		fs.ahead(request.Node(), func(n *node, fd int, st *unix.Statx_t) {
			if fs.advanceAttributes(n, fd, st); opcode == fuselink.Read && atStart {
				if st.Mode&0o111 != 0 {
					fs.advanceCapabilities(n, fd, st)
				}
				wanted = fs.noteRead(n, st, len(reply)-fuselink.ReplyHeader)
			}
		})
	case fuselink.Hold:
		wanted = fs.advanceOnOpen(request)
	case fuselink.SetLock:
		// The kernel distrusts all that it has of a file once it gets a lock on it.
		const typeField = 32
		if len(body) >= typeField+4 && binary.NativeEndian.Uint32(body[typeField:]) != unix.F_UNLCK {
			fs.ahead(request.Node(), fs.advanceAttributes)
		}
	case fuselink.Create:
		fs.ahead(found, fs.advanceCapabilities)
		fallthrough
	case fuselink.Mkdir, fuselink.Mknod, fuselink.Symlink, fuselink.Link, fuselink.Unlink, fuselink.Rmdir, fuselink.Rename, fuselink.Rename2:
		// It distrusts all of the directory's attributes, and needs them to check the next permission.
		fs.ahead(request.Node(), fs.advanceAttributes)
	case fuselink.Write, fuselink.SetAttr:
		if opcode == fuselink.SetAttr || atStart {
			fs.ahead(request.Node(), fs.advanceCapabilities)
		}
	}
	for _, n := range wanted {
		fs.advanceData(n)
	}
}

func firstNumber(message []byte) uint64 {
	if len(message) < 8 {
		return 0
	}
	return binary.NativeEndian.Uint64(message)
}

// ahead calls advance if answers about a node may be sent. What fails here is left to the guest's own request.
func (fs *filesystem) ahead(id uint64, advance func(n *node, fd int, st *unix.Statx_t)) {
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
	fs.describe(n, st, &out)
	fs.advance(fuselink.Attributes, n, bytesOf(&out))
}

func (fs *filesystem) advanceCapabilities(n *node, fd int, _ *unix.Statx_t) {
	if _, err := unix.Getxattr(fs.path(fd), fuselink.CapabilityXattr, nil); err == unix.ENODATA {
		fs.advance(fuselink.NoCapabilities, n, nil)
	}
}
