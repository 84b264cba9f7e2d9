package fileserver

import (
	"encoding/json"
	"io"
	"os"
	"testing"

	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredState(t *testing.T) {
	names := []string{"a/b/deep", "plain"}
	newServer := func(t *testing.T) *guest {
		g := newGuest(t, roomy)
		for _, name := range names {
			g.put(name, name)
		}
		return g
	}
	fixtures.Keep(t, "file-server", func(t *testing.T, dir string) {
		g, nodes := newServer(t), map[string]uint64{}
		g.put("deleted", "deleted")
		for _, name := range append(names, "deleted") {
			nodes[name] = g.node(name)
			g.reads(nodes[name], name)
		}
		g.want("unlink", g.fs.Unlink(nil, new(at(g.root)), "deleted"), 0)
		state, err := io.ReadAll(io.NewSectionReader(g.save(), 0, 1<<20))
		g.check(err)
		known, err := json.Marshal(nodes)
		g.check(err)
		fixtures.Write(t, dir+"/shares", state)
		fixtures.Write(t, dir+"/what-the-guest-knows.json", known)
	}, func(t *testing.T, dir string) {
		var nodes map[string]uint64
		state, err := os.Open(dir + "/shares")
		fixtures.Must(t, err, json.Unmarshal(fixtures.Read(t, dir+"/what-the-guest-knows.json"), &nodes))
		g := newServer(t).successor()
		g.load(state)
		g.check(state.Close())
		for _, name := range append(names, "deleted") {
			g.reads(nodes[name], name)
		}
	})
}
