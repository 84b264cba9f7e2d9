package writeback

import (
	"bytes"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

var changes = []treesync.Op{
	treesync.Dir, treesync.File, treesync.Node, treesync.Link, treesync.Rename, treesync.Remove, treesync.Attrs,
}

// recorder keeps what the guest sends and receives.
type recorder struct {
	io.ReadWriteCloser
	mu            sync.Mutex
	written, read bytes.Buffer
}

func (c *recorder) Write(p []byte) (int, error) {
	c.mu.Lock()
	c.written.Write(p)
	c.mu.Unlock()
	return c.ReadWriteCloser.Write(p)
}

func (c *recorder) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.read.Write(p[:n])
	return n, err
}

// traffic is the messages of one direction.
type traffic []treesync.Message

// takeTraffic returns what the guest has sent and received since the last call.
func (r *rig) takeTraffic() (sent, received traffic) {
	r.betweenRounds(func() {
		r.recorder.mu.Lock()
		defer r.recorder.mu.Unlock()
		sent, received = r.decode(&r.recorder.written), r.decode(&r.recorder.read)
	})
	return sent, received
}

func (r *rig) decode(from io.Reader) (t traffic) {
	for in := treesync.NewDecoder(from); ; {
		m, err := in.Next()
		if err == io.EOF {
			return t
		}
		r.check(err)
		m.Data = slices.Clone(m.Data)
		t = append(t, m)
	}
}

// paths lists the paths of the messages that have one of the ops.
func (t traffic) paths(ops ...treesync.Op) (paths []string) {
	for _, m := range t {
		if slices.Contains(ops, m.Op) {
			paths = append(paths, m.Path)
		}
	}
	slices.Sort(paths)
	return paths
}

// content counts the bytes of files.
func (t traffic) content() (n int) {
	for _, m := range t {
		n += len(m.Data)
	}
	return n
}

func (t traffic) repairs() (n int) {
	for _, m := range t {
		if m.Op == treesync.Begin && m.Has(treesync.Repair) {
			n++
		}
	}
	return n
}

// String is for the log of a test that has failed.
func (t traffic) String() string {
	names := map[treesync.Op]string{
		treesync.Begin: "Begin", treesync.Ack: "Ack", treesync.Dir: "Dir", treesync.File: "File", treesync.Node: "Node",
		treesync.Link: "Link", treesync.List: "List",
		treesync.Rename: "Rename", treesync.Remove: "Remove", treesync.Attrs: "Attrs", treesync.Want: "Want",
	}
	var all []string
	for _, m := range t {
		if names[m.Op] != "" {
			all = append(all, strings.Join(strings.Fields(fmt.Sprintf("%s/%.0d %s %s", names[m.Op], m.Flags, m.Path, m.Target)), " "))
		}
	}
	return "[" + strings.ReplaceAll(strings.Join(all, ", "), "/ ", " ") + "]"
}
