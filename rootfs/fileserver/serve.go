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
	// maxInFlight bounds the memory and threads that requests take. Further ones wait in the guest.
	maxInFlight = 16
	maxJoined   = 8 << 10
)

// connection is the guest's end of the filesystem.
type connection struct {
	fs       *filesystem
	protocol *fuse.ProtocolServer
	counter  *tally.Counter
	spare    exchanges
	// catchUp returns once a restored guest has been sent what to distrust. The filesystem's lock guards the field.
	catchUp func()
	// advancing is set with the first request, if the guest's relay takes answers in advance.
	advancing bool

	mu    sync.Mutex // held for a write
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
	fs.tell = c.send
	fs.mu.Unlock()
	go fs.reportChanges(c.send)
	return c
}

// resume takes over a guest from the server that saved a file.
func (c *connection) resume(from *os.File) error {
	c.fs.mu.Lock()
	defer c.fs.unlock()
	hello, outdated, err := c.fs.load(from)
	if err != nil {
		return err
	}
	// The guest will send no INIT, and the library reads requests according to what that one settled.
	var reply [256]byte
	if _, status := c.protocol.HandleRequest([][]byte{hello}, [][]byte{reply[:]}); !status.Ok() || [4]byte(reply[4:]) != [4]byte{} {
		return damaged("its INIT is refused")
	}
	c.fs.hello, c.catchUp = hello, sync.OnceFunc(func() { c.send(outdated) })
	go c.catchUp() // A guest that lives off its cache asks for nothing.
	return nil
}

// begin takes the first request, and reports whether that has to be an INIT. For a restored guest it waits instead, so
// that any reply tells the guest that it has all the notices.
func (c *connection) begin(request []byte) (fresh bool) {
	c.fs.mu.Lock()
	catchUp := c.catchUp
	if catchUp == nil {
		c.fs.hello = slices.Clone(request)
	}
	c.advancing = fuselink.Request(c.fs.hello).AsksForAdvances()
	c.fs.extended = fuselink.Request(c.fs.hello).OffersExtensions()
	c.fs.mu.Unlock()
	if catchUp != nil {
		catchUp()
	}
	return catchUp == nil
}

// serve answers requests until the stream fails.
func (c *connection) serve() error {
	defer c.spare.free()
	var background sync.WaitGroup
	defer background.Wait()
	slots := make(chan struct{}, maxInFlight)
	from := bufio.NewReader(c.guest)
	for first := true; ; first = false {
		if _, err := from.Peek(1); err != nil { // The wait holds no exchange.
			return err
		}
		c.fs.stir()
		e, err := c.spare.get()
		if err != nil {
			return err
		}
		request, err := fuselink.ReadMessage(from, e.in(), fuselink.RequestHeader)
		if err != nil {
			c.spare.put(e)
			return err
		}
		opcode := fuselink.Request(request).Opcode()
		c.counter.Add(opcode)
		if (first && c.begin(request)) != (opcode == fuselink.Init) {
			c.spare.put(e)
			return errors.New("INIT must be the first request, and come only once")
		}
		switch opcode {
		case fuselink.Interrupt: // No request waits for an event, so each is about to be answered anyway.
			c.spare.put(e)
		case fuselink.Read, fuselink.Write, fuselink.Fsync, fuselink.FsyncDir, fuselink.Fallocate, fuselink.CopyFileRange,
			fuselink.Append, fuselink.Merge:
			// These wait for the disk without the filesystem's lock.
			slots <- struct{}{}
			background.Go(func() {
				c.answer(request, e.out())
				c.spare.put(e)
				<-slots
			})
		default:
			c.answer(request, e.out())
			c.spare.put(e)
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

// handle carries out a request, and returns the size of its reply.
func (c *connection) handle(request fuselink.Request, buf []byte) (int, fuse.Status) {
	if ordersEvents(request.Opcode()) {
		c.fs.readEvents()
		defer c.fs.readEvents()
	}
	carryOut := extensionFor(request.Opcode())
	if carryOut == nil {
		return c.protocol.HandleRequest([][]byte{request}, [][]byte{buf})
	}
	numbers, status := carryOut(c.fs, request.Node(), request.Body())
	if request.Opcode() == fuselink.CountHolds && request.Unique() == 0 {
		return 0, fuse.OK
	}
	return len(fuselink.AppendNumbers(fuselink.AppendHeader(buf[:0], 8*len(numbers), 0, request.Unique()), numbers...)), status
}

// ordersEvents reports whether the host's events are read just before and after a request. For a change, that tells its
// own events from those of others. For a lock, it sends the news of the last holder's work ahead of the grant.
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

// send writes what has been posted, and then messages.
func (c *connection) send(messages []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// A small message is joined to what is posted, so that they cross in one packet.
	if posted := c.fs.takeOutbox(); len(posted) > 0 && len(messages) <= maxJoined {
		messages = append(posted, messages...)
	} else if len(posted) > 0 {
		_, _ = c.guest.Write(posted)
	}
	if len(messages) > 0 {
		_, _ = c.guest.Write(messages) // A stream that has failed also fails the next read.
	}
}
