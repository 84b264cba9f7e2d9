//go:build e2e

package main

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// canaryMark starts the content of each file that the guest must not read.
const canaryMark = "canary:"

// server is a direct connection to the host's file server, with no guest kernel in between.
type server struct {
	channel
	writing sync.Mutex
	last    atomic.Uint64
	waiting sync.Map
	// answers counts the replies. While unread is set, replies are left in the stream.
	answers atomic.Int64
	unread  atomic.Bool
}

var files = sync.OnceValue(func() *server {
	s := &server{channel: channelOf(wire.FilesChannel)}
	go s.listen()
	s.send(hello())
	return s
})

// hello builds the opening request. It asks for prefetching, so that the server reads more than each request names.
func hello() []byte {
	message := request(fuselink.Init, 0, math.MaxUint64, fuse.InitIn{Major: 7, Minor: 41})
	fuselink.Request(message).AskForAdvances()
	return message
}

func (s *server) listen() {
	for from, buf := bufio.NewReader(s), make([]byte, fuselink.MaxMessage); ; {
		stopIf(&s.unread)
		reply, err := fuselink.ReadMessage(from, buf, fuselink.ReplyHeader)
		if err != nil {
			return
		}
		if bytes.Contains(reply, []byte(canaryMark)) {
			check(errors.New("the guest has read a canary"))
		}
		if binary.NativeEndian.Uint64(reply[8:]) != 0 {
			s.answers.Add(1)
		}
		if asker, ok := s.waiting.LoadAndDelete(binary.NativeEndian.Uint64(reply[8:])); ok {
			asker.(chan []byte) <- slices.Clone(reply)
		}
	}
}

// request builds a FUSE request. A string part gets a trailing NUL, bytes are sent unchanged, and a struct is sent without its
// header.
func request(opcode fuselink.Opcode, node, unique uint64, parts ...any) []byte {
	var body []byte
	for _, part := range parts {
		switch part := part.(type) {
		case string:
			body = append(append(body, part...), 0)
		case []byte:
			body = append(body, part...)
		default:
			body = append(body, must(binary.Append(nil, binary.NativeEndian, part))[fuselink.RequestHeader:]...)
		}
	}
	header := fuse.InHeader{Length: uint32(fuselink.RequestHeader + len(body)), Opcode: uint32(opcode), Unique: unique, NodeId: node}
	return append(must(binary.Append(nil, binary.NativeEndian, header)), body...)
}

func (s *server) send(raw []byte) {
	s.writing.Lock()
	defer s.writing.Unlock()
	_, _ = s.Write(raw) // The VM ends with the server.
}

func (s *server) ask(opcode fuselink.Opcode, node uint64, parts ...any) ([]byte, error) {
	unique, answer := s.last.Add(1), make(chan []byte, 1)
	s.waiting.Store(unique, answer)
	s.send(request(opcode, node, unique, parts...))
	reply := <-answer
	if errno := -int32(binary.NativeEndian.Uint32(reply[4:])); errno != 0 {
		return nil, unix.Errno(errno)
	}
	return reply[fuselink.ReplyHeader:], nil
}

// find looks up one name after another.
func (s *server) find(node uint64, names ...string) (uint64, error) {
	for _, name := range names {
		entry, err := s.ask(fuselink.Lookup, node, name)
		if err != nil {
			return 0, err
		}
		if node = binary.NativeEndian.Uint64(entry); node == 0 {
			return 0, unix.ENOENT
		}
	}
	return node, nil
}

// in looks up a path that must exist, below the bind mount at a path of the container.
func (s *server) in(bind string, names ...string) uint64 {
	name, _ := shares.Load(bind)
	return must(s.find(fuse.FUSE_ROOT_ID, append([]string{name.(string)}, names...)...))
}

func (s *server) read(node uint64) ([]byte, error) {
	return s.ask(fuselink.Read, node, fuse.ReadIn{Size: 100})
}

// tally counts how the host has answered a series of attempts.
type tally struct {
	refusals map[string]bool
	allowed  []string
}

func (t *tally) note(attempt string, err error) {
	if t.refusals == nil {
		t.refusals = map[string]bool{}
	}
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		t.refusals[unix.ErrnoName(errno)] = true
	} else {
		t.allowed = append(t.allowed, attempt)
	}
}

// try makes a request that must be refused.
func (t *tally) try(opcode fuselink.Opcode, node uint64, parts ...any) {
	_, err := files().ask(opcode, node, parts...)
	t.note(fmt.Sprintf("%s on node %d with %.40v", opcode, node, parts[len(parts)-1]), err)
}

func (t *tally) String() string {
	return fmt.Sprintf("allowed %q, refused with %s", t.allowed, strings.Join(slices.Sorted(maps.Keys(t.refusals)), " "))
}
