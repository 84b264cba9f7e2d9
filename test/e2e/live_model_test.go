//go:build e2e

package e2e

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
)

const lockedBytes = 8

// modelFile is the state that a single kernel would keep for an inode.
type modelFile struct {
	data []byte
	// Each map gives "r" or "w" for a lock's owner, which is a user or a handle.
	flocks map[any]string
	bytes  [lockedBytes]map[any]string
}

func newModelFile() *modelFile {
	file := &modelFile{flocks: map[any]string{}}
	for i := range file.bytes {
		file.bytes[i] = map[any]string{}
	}
	return file
}

// setLock applies a lock request to all the tables at once, and returns the expected answer.
func setLock(owner any, kind string, tables ...map[any]string) string {
	for _, table := range tables {
		for other, held := range table {
			if other != owner && kind != "u" && (held == "w" || kind == "w") {
				return "EAGAIN"
			}
		}
	}
	for _, table := range tables {
		if table[owner] = kind; kind == "u" {
			delete(table, owner)
		}
	}
	return "ok"
}

type modelHandle struct {
	user *user
	name string
}

// model simulates a folder that all users reach through a single kernel.
type model struct {
	*rand.Rand
	names   map[string]*modelFile
	handles map[modelHandle]*modelFile
}

func (m *model) pick(among ...string) string { return among[m.IntN(len(among))] }

// step picks the next action of a handle's user, applies it to the model, and returns the command with its expected answer.
// Cooperating programs hold a lock while they act on names or data, so needsTurn is true for those actions.
func (m *model) step(h modelHandle) (step string, needsTurn bool) {
	file, name, text := m.handles[h], m.pick("a", "b", "c"), strconv.Itoa(m.IntN(1000))
	say := func(verb string, rest ...any) string {
		return strings.TrimSpace(fmt.Sprintln(append([]any{verb, h.name}, rest...)...))
	}
	if file == nil {
		if m.names[name] == nil {
			m.names[name] = newModelFile()
		}
		m.handles[h] = m.names[name]
		return say("open", name, "rw"), true
	}
	switch verb, kind := m.pick("close", "flock", "flock", "lock", "lock", "file-lock", "append", "append", "write", "truncate", "rename", "read", "read"), m.pick("r", "w", "u"); verb {
	case "close":
		setLock(h, "u", append(file.bytes[:], file.flocks)...)
		setLock(h.user, "u", file.bytes[:]...)
		delete(m.handles, h)
		return say(verb), false
	case "flock":
		if file.flocks[h] != kind {
			delete(file.flocks, h) // A change of type gives up the old lock first.
		}
		return say(verb, kind, "->", setLock(h, kind, file.flocks)), false
	case "lock", "file-lock":
		owner, start := map[string]any{"lock": h.user, "file-lock": h}[verb], m.IntN(lockedBytes)
		length := 1 + m.IntN(lockedBytes-start)
		return say(verb, kind, start, length, "->", setLock(owner, kind, file.bytes[start:start+length]...)), false
	case "append":
		file.data = append(file.data, text...)
		return say(verb, text, "->", len(file.data)), false
	case "write":
		at := m.IntN(len(file.data) + 1)
		file.data = append(file.data, make([]byte, max(at+len(text)-len(file.data), 0))...)
		copy(file.data[at:], text)
		return say(verb, at, text), false
	case "truncate":
		file.data = file.data[:m.IntN(len(file.data)+1)]
		return say(verb, len(file.data)), false
	case "rename":
		from := m.pick("a", "b", "c")
		moved := m.names[from]
		if moved == nil {
			return "rename " + from + " " + name + " -> ENOENT", true
		}
		delete(m.names, from)
		m.names[name] = moved
		return "rename " + from + " " + name, true
	}
	return say("read", "->", strconv.Quote(string(file.data))), true
}

func TestLiveFolderFollowsTheModel(t *testing.T) { followModel(t, max(scaled(600), 200), 1) }

func TestLongLiveFolderFollowsTheModel(t *testing.T) {
	takesMinutes(t)
	followModel(t, max(scaled(3000), 600), 2, 3, 4)
}

// followModel makes the host, and two processes in each of two containers, lock, append to, rename and rewrite three files.
func followModel(t *testing.T, steps int, seeds ...uint64) {
	for _, seed := range seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			likeRunc(t, func(r *rig) {
				f := r.folder()
				first, second := f.mounted(), f.mounted()
				users := []*user{f.onHost(), first.user(), first.user(), second.user(), second.user()}
				for _, u := range users {
					u.does("open turn turn rw")
				}
				m := &model{rand.New(rand.NewPCG(seed, 0)), map[string]*modelFile{}, map[modelHandle]*modelFile{}}
				for range steps {
					h := modelHandle{users[m.IntN(len(users))], m.pick("f", "g")}
					step, needsTurn := m.step(h)
					if needsTurn {
						step = "flock turn w; " + step + "; flock turn u"
					}
					h.user.does(step)
				}
				for name, file := range m.names {
					r.equal("the file "+name, read(f.dir+"/"+name), string(file.data))
				}
				r.equal("the number of names", countEntries(f.dir), len(m.names)+1)
			})
		})
	}
}
