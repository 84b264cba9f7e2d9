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
	// maxCachedBytes bounds the memory that answers use, and nodeOverhead is the cost of one node beyond its data.
	maxCachedBytes = 4 << 20
	nodeOverhead   = 256
	// maxAge limits how much an answer's age can add to the time for which the kernel then caches it.
	maxAge = time.Hour
)

var order = binary.NativeEndian

// answers caches the answers that one file server has sent in advance.
type answers struct {
	// forget returns references that the kernel will never receive to the server. It must not block.
	forget func(node, references uint64)

	mu      sync.Mutex // guards the fields below
	nodes   map[uint64]*nodeAnswers
	entries map[uint64]*entry // the entries that have references left, by the node that they lead to
	recent  list.List         // the values of nodes, least recently used first
	size    int
	reply   []byte
	holds   []uint64 // files whose opens the relay has answered, but not yet reported to the server
}

// nodeAnswers holds the cached answers about one node.
type nodeAnswers struct {
	node    uint64
	element *list.Element
	since   time.Time
	size    int

	attributes []byte
	// getattrDue is set while a GETATTR is expected because a read has invalidated the access time. Any other GETATTR comes from
	// a program that insists on fresh attributes, and goes to the server.
	getattrDue     bool
	noCapabilities bool
	content        []byte
	unread         int
	directory      *directory
	absent         string // a name that the directory lacks
}

func newAnswers(forget func(node, references uint64)) *answers {
	return &answers{forget: forget, nodes: map[uint64]*nodeAnswers{}, entries: map[uint64]*entry{}}
}

// apply applies a message from the server.
func (a *answers) apply(kind fuselink.Advance, node uint64, rest []byte) {
	a.mu.Lock()
	defer a.mu.Unlock()
	n := a.findOrAdd(node)
	switch kind {
	case fuselink.Attributes:
		n.attributes, n.getattrDue = slices.Clone(rest), true
	case fuselink.NoCapabilities:
		n.noCapabilities = true
	case fuselink.Content:
		n.content, n.unread = slices.Clone(rest), len(rest)
	case fuselink.Directory:
		a.dropDirectory(n)
		n.directory = a.parseDirectory(slices.Clone(rest))
	case fuselink.Absent:
		n.absent = string(rest)
	case fuselink.Revoke:
		n.attributes, n.noCapabilities, n.content, n.absent = nil, false, nil, ""
		a.release(a.entries[node])
	case fuselink.RevokeName:
		a.dropName(n.directory, string(rest))
	case fuselink.RevokeDirectory:
		a.dropDirectory(n)
	}
	a.account(n)
	a.trim()
}

// find returns a node's answers, or nil if none are cached.
func (a *answers) find(node uint64) *nodeAnswers {
	n := a.nodes[node]
	if n == nil {
		return nil
	}
	if time.Since(n.since) > maxAge {
		a.drop(n)
		return nil
	}
	a.recent.MoveToBack(n.element)
	return n
}

// findOrAdd returns a node's answers, which may be new and empty. The caller must call account afterwards.
func (a *answers) findOrAdd(node uint64) *nodeAnswers {
	n := a.find(node)
	if n == nil {
		n = &nodeAnswers{node: node, since: time.Now()}
		a.nodes[node], n.element = n, a.recent.PushBack(n)
	}
	return n
}

// account updates the total size after a node's answers have changed.
func (a *answers) account(n *nodeAnswers) {
	size := len(n.attributes) + len(n.content) + len(n.absent)
	if n.directory != nil {
		size += n.directory.size
	}
	if size == 0 && !n.noCapabilities {
		a.drop(n)
		return
	}
	size += nodeOverhead
	a.size, n.size = a.size+size-n.size, size
}

func (a *answers) trim() {
	for a.size > maxCachedBytes {
		a.drop(a.recent.Front().Value.(*nodeAnswers))
	}
}

func (a *answers) drop(n *nodeAnswers) {
	a.dropDirectory(n)
	a.recent.Remove(n.element)
	delete(a.nodes, n.node)
	a.size -= n.size
}

// clear drops all cached answers.
func (a *answers) clear() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, n := range a.nodes {
		a.drop(n)
	}
}

// answer replies to a request from the cache, if it can. It sends under the lock, so that no reply follows its revocation.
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

// compose appends the body of a reply to a.reply, and reports whether the cache could answer.
func (a *answers) compose(request fuselink.Request) (status unix.Errno, ok bool) {
	opcode, body := request.Opcode(), request.Body()
	switch opcode {
	case fuselink.Open, fuselink.OpenDir, fuselink.Flush, fuselink.Ioctl, fuselink.Statx:
		return unix.ENOSYS, true // The server would answer the same. The kernel remembers this except for IOCTL, which isatty sends.
	}
	n := a.find(request.Node())
	if n == nil {
		return 0, false
	}
	switch opcode {
	case fuselink.GetAttr:
		ok, n.getattrDue = n.getattrDue && n.attributes != nil, false
		a.reply = append(a.reply, n.attributes...)
	case fuselink.GetXattr:
		return unix.ENODATA, n.noCapabilities && string(body[8:]) == fuselink.CapabilityXattr+"\x00"
	case fuselink.Lookup:
		ok = a.lookup(n, string(body[:len(body)-1]))
	case fuselink.ReadDir, fuselink.ReadDirPlus:
		offset, size, _ := parseRead(body)
		ok, n.getattrDue = a.list(n.directory, offset, size, opcode == fuselink.ReadDirPlus), true
	case fuselink.Hold:
		ok = n.content != nil
		if ok {
			a.holds, a.reply = append(a.holds, n.node), fuselink.AppendNumbers(a.reply, 0)
		}
	case fuselink.Readlink:
		ok = a.read(n, 0, len(n.content))
	case fuselink.Read:
		offset, size, flags := parseRead(body)
		ok = flags&unix.O_DIRECT == 0 && a.read(n, offset, size)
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

// parseRead decodes a fuse_read_in.
func parseRead(body []byte) (offset uint64, size int, flags uint32) {
	return order.Uint64(body[8:]), int(order.Uint32(body[16:])), order.Uint32(body[32:])
}

// read appends file content to the reply. It frees the content once the kernel has read all of it.
func (a *answers) read(n *nodeAnswers, offset uint64, size int) bool {
	if offset >= uint64(len(n.content)) {
		return false
	}
	part := n.content[offset:]
	part = part[:min(size, len(part))]
	a.reply, n.getattrDue = append(a.reply, part...), true
	n.unread -= len(part)
	if n.unread <= 0 {
		n.content = nil
		a.account(n)
	}
	return true
}
