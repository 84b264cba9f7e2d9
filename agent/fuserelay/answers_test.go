package fuserelay

import (
	"maps"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

const dir, file, other = 2, 3, 4

// rig has been sent a directory with "file", "other", and a name without references.
type rig struct {
	*testing.T
	*answers
	forgotten map[uint64]uint64
}

func newRig(t *testing.T) *rig {
	r := &rig{T: t, forgotten: map[uint64]uint64{}}
	r.answers = newAnswers(func(node, references uint64) { r.forgotten[node] += references })
	r.apply(fuselink.Directory, dir, slices.Concat(listed("file", file, 1), listed("other", other, 2), listed("known", 9, 0)))
	return r
}

// listed makes an entry whose position is its node.
func listed(name string, node, references uint64) []byte {
	entry := make([]byte, 8+fuselink.EntrySize+fuselink.DirentSize+fuselink.Padded(len(name)))
	dirent := entry[8+fuselink.EntrySize:]
	order.PutUint64(entry, references)
	order.PutUint64(entry[8:], node)
	order.PutUint64(dirent[8:], node)
	order.PutUint32(dirent[16:], uint32(len(name)))
	copy(dirent[fuselink.DirentSize:], name)
	return entry
}

func reading(offset uint64, size, flags uint32) string {
	in := make([]byte, 40)
	order.PutUint64(in[8:], offset)
	order.PutUint32(in[16:], size)
	order.PutUint32(in[32:], flags)
	return string(in)
}

// ask returns the body of the relay's reply, or nil if the request is left to the server.
func (r *rig) ask(opcode fuselink.Opcode, node uint64, body string) (reply []byte) {
	request := append(make([]byte, fuselink.RequestHeader), body...)
	order.PutUint32(request[4:], uint32(opcode))
	order.PutUint64(request[16:], node)
	r.answer(request, func(message []byte) {
		if int(order.Uint32(message)) != len(message) {
			r.Errorf("a reply of %d bytes claims %d", len(message), order.Uint32(message))
		}
		reply = slices.Clone(message)[fuselink.ReplyHeader:]
	})
	return reply
}

func (r *rig) finds(name string, node uint64) {
	r.Helper()
	if reply := r.ask(fuselink.Lookup, dir, name+"\x00"); reply == nil || order.Uint64(reply) != node {
		r.Errorf("%s leads to %v, want node %d", name, reply, node)
	}
}

func (r *rig) passesOn(what string, opcode fuselink.Opcode, node uint64, body string) {
	r.Helper()
	if r.ask(opcode, node, body) != nil {
		r.Errorf("%s was answered in the guest", what)
	}
}

func (r *rig) hasForgotten(want map[uint64]uint64) {
	r.Helper()
	if !maps.Equal(r.forgotten, want) {
		r.Errorf("the forgotten references are %v, want %v", r.forgotten, want)
	}
}

func TestEachReferenceIsUsedOrForgottenOnce(t *testing.T) {
	r := newRig(t)
	r.finds("file", file)
	r.finds("other", other)
	r.finds("missing", 0)
	r.passesOn("a name whose references are spent", fuselink.Lookup, dir, "file\x00")
	r.passesOn("a name without any", fuselink.Lookup, dir, "known\x00")
	r.passesOn("too long a name", fuselink.Lookup, dir, string(make([]byte, 300)))
	r.clear()
	r.apply(fuselink.Revoke, other, nil)
	r.hasForgotten(map[uint64]uint64{other: 1})
	if r.size != 0 || len(r.nodes)+len(r.entries)+r.recent.Len() != 0 {
		t.Errorf("%d bytes are still held", r.size)
	}
}

func TestRevokedAnswersAreLeftToTheServer(t *testing.T) {
	r := newRig(t)
	const capabilities = "\x00\x00\x00\x00\x00\x00\x00\x00" + fuselink.CapabilityXattr + "\x00"
	r.apply(fuselink.Content, file, []byte("data"))
	r.apply(fuselink.Attributes, file, []byte("attributes"))
	r.apply(fuselink.NoCapabilities, file, nil)
	if r.ask(fuselink.GetXattr, file, capabilities) == nil {
		t.Error("the capabilities were asked of the server")
	}
	r.apply(fuselink.Revoke, file, nil)
	r.passesOn("the entry", fuselink.Lookup, dir, "file\x00")
	r.passesOn("the data", fuselink.Read, file, reading(0, 10, 0))
	r.passesOn("the attributes", fuselink.GetAttr, file, "")
	r.passesOn("the capabilities", fuselink.GetXattr, file, capabilities)

	r.apply(fuselink.RevokeName, dir, []byte("new"))
	r.passesOn("a new name", fuselink.Lookup, dir, "new\x00")
	r.passesOn("the listing", fuselink.ReadDir, dir, reading(0, 4096, 0))
	r.finds("missing", 0)
	r.apply(fuselink.RevokeDirectory, dir, nil)
	r.passesOn("a missing name", fuselink.Lookup, dir, "missing\x00")
	r.hasForgotten(map[uint64]uint64{file: 1, other: 2})
}

func TestListingIsPagedAndHandsOverReferences(t *testing.T) {
	r := newRig(t)
	const each = fuselink.EntrySize + fuselink.DirentSize + 8
	if page := r.ask(fuselink.ReadDirPlus, dir, reading(0, 2*each-1, 0)); len(page) != each || order.Uint64(page) != file {
		t.Errorf("the first page is %v", page)
	}
	if page := r.ask(fuselink.ReadDirPlus, dir, reading(other, 4096, 0)); len(page) != each || order.Uint64(page) != 0 {
		t.Errorf("the page with an entry that has no references is %v", page)
	}
	if page := r.ask(fuselink.ReadDir, dir, reading(9, 4096, 0)); page == nil || len(page) != 0 {
		t.Errorf("the end is %v", page)
	}
	r.clear()
	r.hasForgotten(map[uint64]uint64{other: 2})
}

func TestAttributesAreAnsweredOnceAfterARead(t *testing.T) {
	r := newRig(t)
	r.finds("file", file)
	r.apply(fuselink.Content, file, []byte("content"))
	r.passesOn("a stat that insists", fuselink.GetAttr, file, "")
	r.passesOn("a direct read", fuselink.Read, file, reading(0, 10, unix.O_DIRECT))
	if got := string(r.ask(fuselink.Read, file, reading(3, 10, 0))) + string(r.ask(fuselink.Read, file, reading(0, 3, 0))); got != "tentcon" {
		t.Errorf("read %q", got)
	}
	r.passesOn("a second read", fuselink.Read, file, reading(0, 10, 0))
	if reply := r.ask(fuselink.GetAttr, file, ""); len(reply) != 104 {
		t.Errorf("the attributes are %v", reply)
	}
	r.passesOn("another stat that insists", fuselink.GetAttr, file, "")
}

func TestAnswersAreBoundedInSizeAndAge(t *testing.T) {
	r := newRig(t)
	for node := range uint64(2 * maxCachedBytes / fuselink.MaxIO) {
		r.apply(fuselink.Content, 100+node, make([]byte, fuselink.MaxIO))
	}
	if r.size > maxCachedBytes {
		t.Errorf("%d bytes are held", r.size)
	}
	r.hasForgotten(map[uint64]uint64{file: 1, other: 2})

	r = newRig(t)
	r.nodes[dir].since = time.Now().Add(-maxAge - time.Second)
	r.passesOn("an old entry", fuselink.Lookup, dir, "file\x00")
	r.hasForgotten(map[uint64]uint64{file: 1, other: 2})
}

func TestOpenOfAFileThatWasSentIsAnsweredAndReportedLater(t *testing.T) {
	r := newRig(t)
	r.apply(fuselink.Content, file, []byte("text"))
	if r.ask(fuselink.Hold, file, "") == nil || r.ask(fuselink.Hold, other, "") != nil {
		t.Error("the relay must answer for the file whose content it has, and for no other")
	}
	if first, second := r.takeHolds(), r.takeHolds(); !slices.Equal(first, []uint64{file}) || second != nil {
		t.Errorf("the server would hear of %v, and then of %v", first, second)
	}
}

func TestOnlyTheLastAbsentNameIsAnsweredUntilItsDirectoryChanges(t *testing.T) {
	r := newRig(t)
	r.apply(fuselink.RevokeDirectory, dir, nil)
	r.apply(fuselink.Absent, dir, []byte("first"))
	r.apply(fuselink.Absent, dir, []byte("second"))
	r.finds("second", 0)
	r.passesOn("an earlier absent name", fuselink.Lookup, dir, "first\x00")
	r.passesOn("the name in another directory", fuselink.Lookup, other, "second\x00")
	r.apply(fuselink.Revoke, dir, nil)
	r.passesOn("a name in a changed directory", fuselink.Lookup, dir, "second\x00")
}
