package treesync

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// ErrChanged means that a file was not sent, because it was written to while it was being read.
var ErrChanged = errors.New("the file is being written")

// Range is the part of a file from Start up to End.
type Range struct{ Start, End int64 }

// Sender describes files for one turn of an exchange.
type Sender struct {
	*Encoder
	Descriptors Descriptors
	// Omit, if it is set, chooses paths that Path leaves out, with all that is below them.
	Omit func(path string) bool

	buf []byte
	// links holds, by inode number, each file with several names that Path has sent.
	links map[uint64]*linked
}

type linked struct {
	firstPath   string
	attr        Attr // Two layers of an overlay can use the same inode number.
	namesUnsent int64
}

// PartlyLinked returns a path of each file that Path has sent under some of its names, but not all.
func (s *Sender) PartlyLinked() (paths []string) {
	for _, l := range s.links {
		if l.namesUnsent > 0 {
			paths = append(paths, l.firstPath)
		}
	}
	return paths
}

// Send leaves out a change whose path is too long, as it can be once a directory has been moved deep into another.
func (s *Sender) Send(m Message) {
	if max(len(m.Path), len(m.Target)) <= MaxPath {
		s.Encoder.Send(m)
	}
}

// Content says which content of a regular file to send.
type Content struct {
	// Patch sends only the ranges in Changes, to a peer that has the rest at the same path.
	Patch   bool
	Changes []Range
	// Steady refuses a file that changes while it is being read.
	Steady bool
}

// NonDir sends a file of any type but a directory. A device is sent as the removal of whatever it has replaced.
func (s *Sender) NonDir(path string, o *Opened, c Content) error {
	switch {
	case o.IsDevice():
		s.Send(Message{Op: Remove, Path: path})
		return nil
	case !o.Is(unix.S_IFREG):
		s.Send(Message{Op: Node, Path: path, Attr: o.Attr, Target: o.Target})
		return nil
	}
	if s.buf == nil {
		s.buf = make([]byte, chunkSize)
	}
	// A file of up to a page gains nothing from holes, and is spared the search for them.
	if o.Size <= 4<<10 && !c.Patch {
		return s.smallFile(path, o, c)
	}
	start := Message{Op: File, Path: path, Attr: o.Attr}
	if c.Patch {
		start.Flags = Patch
	} else if hole, _ := unix.Seek(o.FD, 0, unix.SEEK_HOLE); hole >= o.Size && o.Size < chunkSize {
		return s.smallFile(path, o, c)
	} else {
		c.Changes = []Range{{0, o.Size}}
	}
	s.Send(start)
	var err error
	for _, r := range c.Changes {
		if err == nil {
			err = s.sendRange(o.FD, Range{r.Start, min(r.End, o.Size)}, c.Patch)
		}
	}
	var now unix.Stat_t
	if err == nil && c.Steady && (unix.Fstat(o.FD, &now) != nil || now.Size != o.Size || now.Mtim != o.Modified) {
		err = ErrChanged
	}
	end := Message{Op: End}
	if err != nil {
		end.Flags = Abort
	}
	s.Send(end)
	return err
}

func (s *Sender) smallFile(path string, o *Opened, c Content) error {
	n, err := unix.Pread(o.FD, s.buf, 0)
	if err != nil {
		return err
	}
	if c.Steady && int64(n) != o.Size {
		return ErrChanged
	}
	m := Message{Op: File, Flags: Last, Path: path, Attr: o.Attr, Data: s.buf[:n]}
	m.Attr.Size = int64(n)
	s.Send(m)
	return nil
}

func (s *Sender) sendRange(fd int, r Range, withHoles bool) error {
	for at := r.Start; at < r.End && s.err == nil; {
		data, err := unix.Seek(fd, at, unix.SEEK_DATA)
		if err == unix.ENXIO {
			data = r.End
		} else if err != nil {
			return err
		}
		if data = min(data, r.End); data > at {
			if withHoles {
				s.Send(Message{Op: Hole, Offset: at, Attr: Attr{Size: data - at}})
			}
			at = data
			continue
		}
		hole, err := unix.Seek(fd, at, unix.SEEK_HOLE)
		if err != nil {
			return ignore(err, unix.ENXIO) // The file has been truncated.
		}
		for end := min(hole, r.End); at < end && s.err == nil; {
			n, err := unix.Pread(fd, s.buf[:min(chunkSize, end-at)], at)
			if n <= 0 {
				return err
			}
			s.Send(Message{Op: Data, Offset: at, Data: s.buf[:n]})
			at += int64(n)
		}
	}
	return nil
}

// Path sends the file at a path below top, or its removal if there is none. It sends a directory's content only if deep is set.
func (s *Sender) Path(top int, path string, deep bool) error {
	parent, name := Split(path)
	dir, err := OpenDir(top, parent)
	if IsGone(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read /%s: %w", parent, err)
	}
	defer Close(dir)
	return s.entry(dir, name, path, deep)
}

// DirAttrs sends the attributes of the directory at a path below top, if there is one. Changing its entries has changed its time.
func (s *Sender) DirAttrs(top int, path string) error {
	fd, err := OpenDir(top, path)
	if IsGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	o := &Opened{FD: fd}
	defer o.Close()
	if err = s.Descriptors.Describe(o); err == nil {
		s.Send(Message{Op: Attrs, Path: path, Attr: o.Attr})
	}
	return err
}

func (s *Sender) entry(dir int, name, path string, deep bool) error {
	if s.Omit != nil && s.Omit(path) {
		return nil
	}
	o, err := s.Descriptors.Open(dir, name)
	if IsGone(err) {
		s.Send(Message{Op: Remove, Path: path})
		return nil
	} else if err != nil {
		return fmt.Errorf("read /%s: %w", path, err)
	}
	defer o.Close()
	if o.Is(unix.S_IFDIR) {
		return s.dir(o, path, deep)
	}
	if l := s.links[o.Inode]; l != nil && o.Links > 1 && l.attr.Equal(o.Attr) {
		s.Send(Message{Op: Link, Path: path, Target: l.firstPath})
		l.namesUnsent--
		return nil
	}
	if err := s.NonDir(path, o, Content{}); err != nil {
		return fmt.Errorf("read /%s: %w", path, err)
	}
	if o.Links > 1 && !o.IsDevice() {
		if s.links == nil {
			s.links = map[uint64]*linked{}
		}
		s.links[o.Inode] = &linked{path, o.Attr, int64(o.Links) - 1}
	}
	return nil
}

func (s *Sender) dir(o *Opened, path string, deep bool) error {
	s.Send(Message{Op: Dir, Path: path, Attr: o.Attr})
	if !deep {
		return nil
	}
	names, err := Names(o.FD)
	for _, name := range names {
		if err == nil {
			err = s.entry(o.FD, name, Join(path, name), true)
		}
	}
	s.Send(Message{Op: Attrs, Path: path, Attr: o.Attr}) // The new entries have changed the directory's time.
	return err
}
