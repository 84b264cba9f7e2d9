package fuserelay

import (
	"container/list"
	"encoding/binary"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const (
	// maxHeld bounds the memory that answers take, and heldOverhead is what one node costs beside its bytes.
	maxHeld      = 4 << 20
	heldOverhead = 256
	// maxAge keeps an answer from adding much to the time for which the kernel then trusts it.
	maxAge = time.Hour
)

var order = binary.NativeEndian

// answers holds what one server has sent in advance.
type answers struct {
	// forget takes references that the kernel will never get. It may not block.
	forget func(node, references uint64)

	mu      sync.Mutex
	nodes   map[uint64]*held
	entries map[uint64]*entry // those that have references left, by the node that they lead to
	recent  list.List         // of nodes, least recently used first
	size    int
	reply   []byte
	holds   []uint64 // files whose opening the server has yet to hear of
}

// held is the answers about one node.
type held struct {
	node  uint64
	place *list.Element
	since time.Time
	size  int

	attributes []byte
	// due is set while the kernel has a reason of its own to ask for them: it distrusts the access time after any read.
	// Otherwise it asks because a program insists, and the server answers.
	due            bool
	noCapabilities bool
	content        []byte
	unread         int
	directory      *directory
}

func newAnswers(forget func(node, references uint64)) *answers {
	return &answers{forget: forget, nodes: map[uint64]*held{}, entries: map[uint64]*entry{}}
}

// take applies a message from the server.
func (a *answers) take(kind fuselink.Advance, node uint64, rest []byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	h := a.hold(node)
	switch kind {
	case fuselink.Attributes:
		h.attributes, h.due = slices.Clone(rest), true
	case fuselink.NoCapabilities:
		h.noCapabilities = true
	case fuselink.Content:
		h.content, h.unread = slices.Clone(rest), len(rest)
	case fuselink.Directory:
		a.dropDirectory(h)
		h.directory = a.parseDirectory(slices.Clone(rest))
	case fuselink.Revoke:
		h.attributes, h.noCapabilities, h.content = nil, false, nil
		a.release(a.entries[node])
	case fuselink.RevokeName:
		a.dropName(h.directory, string(rest))
	case fuselink.RevokeDirectory:
		a.dropDirectory(h)
	}
	a.account(h)
	a.trim()
}

// find returns nil if nothing is held for a node.
func (a *answers) find(node uint64) *held {
	h := a.nodes[node]
	if h == nil {
		return nil
	}
	if time.Since(h.since) > maxAge {
		a.drop(h)
		return nil
	}
	a.recent.MoveToBack(h.place)
	return h
}

// hold finds or makes a node's record. The caller accounts for it.
func (a *answers) hold(node uint64) *held {
	h := a.find(node)
	if h == nil {
		h = &held{node: node, since: time.Now()}
		a.nodes[node], h.place = h, a.recent.PushBack(h)
	}
	return h
}

// account follows a change to a record.
func (a *answers) account(h *held) {
	size := len(h.attributes) + len(h.content)
	if h.directory != nil {
		size += h.directory.size
	}
	if size == 0 && !h.noCapabilities {
		a.drop(h)
		return
	}
	size += heldOverhead
	a.size, h.size = a.size+size-h.size, size
}

func (a *answers) trim() {
	for a.size > maxHeld {
		a.drop(a.recent.Front().Value.(*held))
	}
}

func (a *answers) drop(h *held) {
	a.dropDirectory(h)
	a.recent.Remove(h.place)
	delete(a.nodes, h.node)
	a.size -= h.size
}

// clear drops everything.
func (a *answers) clear() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, h := range a.nodes {
		a.drop(h)
	}
}

// answer replies to a request if it can. It does so under the lock, so that no reply follows its own revocation.
func (a *answers) answer(request fuselink.Request, send func(reply []byte)) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.reply = append(a.reply[:0], make([]byte, fuselink.ReplyHeader)...)
	status, ok := a.compose(request)
	if ok {
		fuselink.AppendHeader(a.reply[:0], len(a.reply)-fuselink.ReplyHeader, -int32(status), request.Unique())
		send(a.reply)
	}
	return ok
}

// compose appends the body of a reply.
func (a *answers) compose(request fuselink.Request) (status unix.Errno, ok bool) {
	opcode, body := request.Opcode(), request.Body()
	switch opcode {
	case fuselink.Open, fuselink.OpenDir, fuselink.Flush, fuselink.Ioctl, fuselink.Statx:
		return unix.ENOSYS, true // As the server says. The kernel remembers that for all but IOCTL, which each isatty sends.
	}
	h := a.find(request.Node())
	if h == nil {
		return 0, false
	}
	switch opcode {
	case fuselink.GetAttr:
		ok, h.due = h.due && h.attributes != nil, false
		a.reply = append(a.reply, h.attributes...)
	case fuselink.GetXattr:
		return unix.ENODATA, h.noCapabilities && string(body[8:]) == fuselink.CapabilityXattr+"\x00"
	case fuselink.Lookup:
		ok = a.lookup(h.directory, string(body[:len(body)-1]))
	case fuselink.ReadDir, fuselink.ReadDirPlus:
		offset, size, _ := parseRead(body)
		ok, h.due = a.list(h.directory, offset, size, opcode == fuselink.ReadDirPlus), true
	case fuselink.Hold:
		if ok = h.content != nil; ok {
			a.holds, a.reply = append(a.holds, h.node), fuselink.AppendNumbers(a.reply, 0)
		}
	case fuselink.Readlink:
		ok = a.read(h, 0, len(h.content))
	case fuselink.Read:
		offset, size, flags := parseRead(body)
		ok = flags&unix.O_DIRECT == 0 && a.read(h, offset, size)
	}
	a.trim()
	return 0, ok
}

func (a *answers) takeHolds() (nodes []uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	nodes, a.holds = a.holds, nil
	return nodes
}

// parseRead takes a fuse_read_in apart.
func parseRead(body []byte) (offset uint64, size int, flags uint32) {
	return order.Uint64(body[8:]), int(order.Uint32(body[16:])), order.Uint32(body[32:])
}

// read lets go of the content once the kernel has it all.
func (a *answers) read(h *held, offset uint64, size int) bool {
	if offset >= uint64(len(h.content)) {
		return false
	}
	part := h.content[offset:]
	part = part[:min(size, len(part))]
	a.reply, h.due = append(a.reply, part...), true
	if h.unread -= len(part); h.unread <= 0 {
		h.content = nil
		a.account(h)
	}
	return true
}
