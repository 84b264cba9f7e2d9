package writeback

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// importsPerRead is how many of the host's changes are applied before the events that they cause are discarded.
const importsPerRead = 1024

var errHostGone = errors.New("the connection to the host's file server has ended")

// hostError means that the host could not apply a change, and importError that the guest could not apply one of the host's.
type (
	hostError   struct{ error }
	importError struct{ error }
)

func isImportError(err error) bool {
	_, is := errors.AsType[importError](err)
	return is
}

func (s *Set) readReplies() {
	defer close(s.replies)
	for in := treesync.NewDecoder(s.stream); ; {
		m, err := in.Next()
		switch {
		case err != nil:
			_ = s.stream.Close() // It never fails.
			return
		case m.Op == treesync.Pending:
			s.hostChanged.Store(true)
			s.interrupt()
		default:
			m.Data = slices.Clone(m.Data)
			s.replies <- m
		}
	}
}

// exchange takes the guest's turn by calling send, and then reads the host's turn. It returns what the host has asked for.
func (s *Set) exchange(t *tree, flags treesync.Flags, pull bool, send func(*treesync.Sender) error) ([]treesync.Message, error) {
	out := &treesync.Sender{Encoder: treesync.NewEncoder(s.stream), Descriptors: descriptors}
	out.Send(treesync.Message{Op: treesync.Begin, Flags: flags, Target: t.Name})
	sendErr := send(out)
	commit := treesync.Message{Op: treesync.Commit}
	if pull {
		commit.Flags = treesync.Pull
	}
	out.Send(commit)
	_ = out.Flush() // If the stream has ended, so have the replies.

	// The thread's ID tells the events of the imports from the workload's.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	in := importer{Set: s, tree: t, receiver: treesync.Receiver{
		Descriptors: descriptors, Top: t.view, Upper: t.upper, ViaUpper: t.Upper != "", InPlace: t.starting,
	}}
	var wants []treesync.Message
	for m := range s.replies {
		switch m.Op {
		case treesync.Want, treesync.WantList:
			wants = append(wants, m)
		case treesync.Ack:
			importErr := in.finish()
			if pull {
				out.Send(treesync.Message{Op: treesync.Ack, Target: textOf(importErr)})
				_ = out.Flush() // The next exchange finds a stream that has ended.
			}
			if m.Target != "" && (importErr == nil || !t.starting) {
				return wants, hostError{errors.New("the host cannot " + m.Target)}
			}
			return wants, cmp.Or(sendErr, importErr)
		default:
			in.apply(&m)
		}
	}
	in.receiver.Reset()
	return nil, errHostGone
}

func textOf(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()[:min(len(err.Error()), 1000)]
}

// importer applies the host's changes of one exchange.
type importer struct {
	*Set
	tree     *tree
	receiver treesync.Receiver
	count    int
	err      error
}

func (in *importer) apply(m *treesync.Message) {
	if in.count%importsPerRead == 0 {
		own := 0
		if in.count > 0 {
			own = unix.Gettid()
		}
		in.readEvents(own)
	}
	in.count++
	path := m.Path
	if m.Op == treesync.End {
		path = in.receiver.Receiving()
	}
	// If a directory is gone, the workload has removed it since the host made the change.
	if err := in.receiver.Apply(m); err != nil && !treesync.IsGone(err) {
		in.err = cmp.Or(in.err, err)
	} else if path != "" && in.receiver.Receiving() == "" && in.tree.WriteBack {
		if m.Op == treesync.Link {
			in.adopt(m.Target, true)
		}
		in.adopt(path, m.Op != treesync.Attrs)
	}
}

func (in *importer) finish() error {
	in.receiver.Reset()
	if in.count == 0 {
		return nil
	}
	in.readEvents(unix.Gettid())
	// Commit the journal. After a crash, a file that the disk lacked would be taken for a file that the workload has removed.
	if in.tree.WriteBack {
		in.err = cmp.Or(in.err, unix.Fsync(in.tree.upper))
	}
	if in.err != nil {
		return importError{errors.New("the guest cannot " + in.err.Error())}
	}
	return nil
}

// adopt remembers the directories of a path that both sides now have, and the file at its end if that has several names.
func (in *importer) adopt(path string, withFile bool) {
	d := in.tree.top
	for rest := path; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		if child := d.dirs[name]; child != nil && rest != "" {
			d = child
			continue
		}
		p := place{d, strings.Clone(name)}
		fd, err := d.open()
		if err != nil {
			return
		}
		o, err := descriptors.Open(fd, name)
		treesync.Close(fd)
		if err != nil {
			in.vacate(p)
			return
		}
		d = in.adoptEntry(p, o, withFile && rest == "")
		if o.Close(); d == nil {
			return
		}
	}
}

// adoptEntry returns nil unless the entry is a directory.
func (in *importer) adoptEntry(p place, o *treesync.Opened, withFile bool) *dir {
	if !o.Is(unix.S_IFDIR) {
		if withFile {
			in.vacate(p)
			in.rememberLinked(p, o)
		}
		return nil
	}
	key, err := in.tree.keyOf(o.FD)
	if known := in.dirs[key]; err != nil || known != nil {
		return known
	}
	if p.dir.dirs[p.name] != nil {
		return nil // The workload has just replaced the directory, which the next round sends.
	}
	in.vacate(p)
	d, _ := in.newDir(in.tree, o.FD) // The key has just been read.
	d.moveTo(p)
	// Events report all that an empty directory gets from now on, so the host's files in it need never be sent back.
	names, err := treesync.Names(o.FD)
	d.scanned = err == nil && len(names) == 0
	if !d.scanned {
		p.dir.mark(p.name, created)
	}
	return d
}

// rememberLinked notes that both sides have the same file at a place, if the file must be known by its handle.
func (s *Set) rememberLinked(p place, o *treesync.Opened) {
	if o.IsDevice() || !p.dir.tree.WriteBack {
		return
	}
	// A restored guest may have the file open under a name that it has lost, or have it mapped.
	if !s.kernel.useOf(o).hasStaleName && o.Links == 1 {
		return
	}
	if f, err := s.track(p, o.FD); err == nil {
		f.changed = f.changed && len(f.names) > 0
		f.sentSize, f.sentTime = o.Size, o.Modified
		f.attach(p)
	}
}
