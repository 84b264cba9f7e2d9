package fileserver

import (
	"bufio"
	"errors"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
	"github.com/agentvm/agentvm/rootfs/fileserver/tally"
)

const (
	// maxInFlight bounds the memory and threads that requests use. Further requests wait in the guest.
	maxInFlight = 16
	maxJoined   = 8 << 10 // the largest message that send copies in order to join it to others
)

// connection carries one guest's requests and replies.
type connection struct {
	fs       *filesystem
	protocol *fuse.ProtocolServer
	counter  *tally.Counter
	buffers  bufferPool
	// catchUp returns once a restored guest has been sent the notices that invalidate its cache. It is guarded by fs.mu.
	catchUp func()
	// advancing is set at the first request, if the guest's relay accepts answers in advance.
	advancing bool

	mu    sync.Mutex // serializes writes to guest
	guest io.ReadWriter
}

// connect starts to report changes to a guest.
func (fs *filesystem) connect(guest io.ReadWriter, counter *tally.Counter) *connection {
	c := &connection{fs: fs, guest: guest, counter: counter, protocol: fuse.NewProtocolServer(fs, &fuse.MountOptions{
		MaxWrite:             fuselink.MaxIO,
		MaxBackground:        maxInFlight,
		EnableSymlinkCaching: true,
		EnableAcl:            true,
		ExtraCapabilities: fuse.CAP_READDIRPLUS_AUTO | fuse.CAP_HANDLE_KILLPRIV_V2 | fuse.CAP_NO_OPENDIR_SUPPORT |
			fuse.CAP_DIRECT_IO_ALLOW_MMAP | fuse.CAP_DONT_MASK | fuselink.Extensions,
		DisabledCapabilities: fuse.CAP_PASSTHROUGH,
	})}
	fs.mu.Lock()
	fs.sendNotices = c.send
	fs.mu.Unlock()
	go fs.reportChanges(c.send)
	return c
}

// restore loads a saved state, and takes over the guest of the server that saved it.
func (c *connection) restore(from *os.File) error {
	c.fs.mu.Lock()
	defer c.fs.unlock()
	var initRequest, invalidations []byte
	var err error
	if c.fs.immutable {
		initRequest, err = c.fs.loadImages(from)
	} else {
		initRequest, invalidations, err = c.fs.load(from)
	}
	if err != nil {
		return err
	}
	// The guest sends no new INIT, but the library parses requests according to what INIT negotiated. So replay it.
	var reply [256]byte
	if _, status := c.protocol.HandleRequest([][]byte{initRequest}, [][]byte{reply[:]}); !status.Ok() || [4]byte(reply[4:]) != [4]byte{} {
		return damaged("its INIT is refused")
	}
	c.fs.initRequest, c.catchUp = initRequest, sync.OnceFunc(func() { c.send(invalidations) })
	go c.catchUp() // A guest that works from its cache sends no request that would trigger this.
	return nil
}

// begin handles the first request, and reports whether it must be an INIT. For a restored guest, it first sends the notices, so
// that any reply proves that the guest has received them all.
func (c *connection) begin(request []byte) (fresh bool) {
	c.fs.mu.Lock()
	catchUp := c.catchUp
	if catchUp == nil {
		c.fs.initRequest = slices.Clone(request)
	}
	c.advancing = fuselink.Request(c.fs.initRequest).AsksForAdvances()
	c.fs.advancing = c.advancing
	c.fs.extended = fuselink.Request(c.fs.initRequest).OffersExtensions()
	c.fs.mu.Unlock()
	if catchUp != nil {
		catchUp()
	}
	return catchUp == nil
}

// serve answers requests until the stream fails.
func (c *connection) serve() error {
	defer c.buffers.free()
	var background sync.WaitGroup
	defer background.Wait()
	slots := make(chan struct{}, maxInFlight)
	from := bufio.NewReader(c.guest)
	for first := true; ; first = false {
		if _, err := from.Peek(1); err != nil { // An idle server waits here without holding a buffer.
			return err
		}
		c.fs.noteWork()
		buf, err := c.buffers.get()
		if err != nil {
			return err
		}
		request, err := fuselink.ReadMessage(from, buf.in(), fuselink.RequestHeader)
		if err != nil {
			c.buffers.put(buf)
			return err
		}
		opcode := fuselink.Request(request).Opcode()
		c.counter.Add(opcode)
		if (first && c.begin(request)) != (opcode == fuselink.Init) {
			c.buffers.put(buf)
			return errors.New("INIT must be the first request, and come only once")
		}
		switch opcode {
		case fuselink.Interrupt: // No request blocks on an event, so each will be answered soon anyway.
			c.buffers.put(buf)
		case fuselink.Read, fuselink.Write, fuselink.Fsync, fuselink.FsyncDir, fuselink.Fallocate, fuselink.CopyFileRange,
			fuselink.Append, fuselink.Merge:
			// These requests wait for the disk without holding the filesystem's lock.
			slots <- struct{}{}
			background.Go(func() {
				c.answer(request, buf.out())
				c.buffers.put(buf)
				<-slots
			})
		default:
			c.answer(request, buf.out())
			c.buffers.put(buf)
		}
	}
}

func (c *connection) answer(request, buf []byte) {
	n, status := c.handle(request, buf)
	if !status.Ok() {
		c.send(fuselink.AppendHeader(buf[:0], 0, -int32(status), fuselink.Request(request).Unique()))
	} else if n > 0 {
		if c.advancing {
			c.fs.anticipate(request, buf[:n])
		}
		c.send(buf[:n])
	}
}

// requestHandler carries out a request without the FUSE library, and returns the numbers of its reply.
type requestHandler func(fs *filesystem, id uint64, body []byte) ([]uint64, fuse.Status)

// extensions handles the requests that the FUSE library does not know.
var extensions = map[fuselink.Opcode]requestHandler{
	fuselink.Hold:       (*filesystem).holdOpen,
	fuselink.CountHolds: (*filesystem).countHolds,
	fuselink.Append:     (*filesystem).appendWhole,
	fuselink.Merge:      (*filesystem).merge,
	fuselink.Watch:      (*filesystem).forwardEvents,
}

// handle carries out a request, and returns the size of its reply.
func (c *connection) handle(request fuselink.Request, buf []byte) (int, fuse.Status) {
	if ordersEvents(request.Opcode()) {
		c.fs.readEvents()
		defer c.fs.readEvents()
	}
	handler := extensions[request.Opcode()]
	if c.fs.immutable {
		handler = imageHandler(request.Opcode())
	}
	if handler == nil {
		return c.protocol.HandleRequest([][]byte{request}, [][]byte{buf})
	}
	numbers, status := handler(c.fs, request.Node(), request.Body())
	if request.Opcode() == fuselink.CountHolds && request.Unique() == 0 {
		return 0, fuse.OK
	}
	return len(fuselink.AppendNumbers(fuselink.AppendHeader(buf[:0], 8*len(numbers), 0, request.Unique()), numbers...)), status
}

// ordersEvents reports whether the host's events must be read just before and after a request. For a change, that separates the
// request's events from those of other writers. For a lock, it sends the previous holder's changes ahead of the grant.
func ordersEvents(opcode fuselink.Opcode) bool {
	switch opcode {
	case fuselink.SetLock, fuselink.Watch, fuselink.SetAttr, fuselink.SetXattr, fuselink.RemoveXattr,
		fuselink.Write, fuselink.Append, fuselink.Merge, fuselink.Fallocate, fuselink.CopyFileRange,
		fuselink.Create, fuselink.Tmpfile, fuselink.Mkdir, fuselink.Mknod, fuselink.Symlink, fuselink.Link,
		fuselink.Unlink, fuselink.Rmdir, fuselink.Rename, fuselink.Rename2:
		return true
	}
	return false
}

// send writes the posted messages, and then the given messages.
func (c *connection) send(messages []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A small message is joined to the posted messages, so that they travel in one packet.
	if posted := c.fs.takeOutbox(); len(posted) > 0 && len(messages) <= maxJoined {
		messages = append(posted, messages...)
	} else if len(posted) > 0 {
		_, _ = c.guest.Write(posted)
	}
	if len(messages) > 0 {
		_, _ = c.guest.Write(messages) // If the stream has failed, the next read reports it.
	}
}
