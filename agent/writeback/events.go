package writeback

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

var order = binary.NativeEndian

// change is what has happened to a name since it was last sent.
type change uint8

const (
	// attributes alone means that the host has the right content.
	attributes change = 1 << iota
	// created means that the name may now be another file, or none.
	created
	modified
	closed
	// gotDir means that a directory has come to the name, and movedDir that it has come from elsewhere.
	gotDir
	movedDir
)

const (
	nameEvents = unix.FAN_CREATE | unix.FAN_DELETE | unix.FAN_MOVED_FROM | unix.FAN_MOVED_TO
	// The sizes of struct fanotify_event_metadata, of an info record's header, and of a filesystem ID with a handle's header.
	metadataSize, infoHeaderSize, keyHeaderSize = 24, 4, 16
)

func openEvents() (int, error) {
	return unix.FanotifyInit(unix.FAN_CLASS_NOTIF|unix.FAN_REPORT_DFID_NAME|unix.FAN_REPORT_FID|unix.FAN_REPORT_TID|
		unix.FAN_UNLIMITED_QUEUE|unix.FAN_NONBLOCK|unix.FAN_CLOEXEC, unix.O_RDONLY)
}

// watch reports the changes on the whole filesystem of a tree. Unmounting the filesystem ends that.
func (s *Set) watch(t *tree) error {
	var disk unix.Statfs_t
	if err := unix.Fstatfs(t.upper, &disk); err != nil {
		return err
	}
	t.fsid = disk.Fsid
	const mask = nameEvents | unix.FAN_MODIFY | unix.FAN_ATTRIB | unix.FAN_CLOSE_WRITE | unix.FAN_ONDIR
	return unix.FanotifyMark(s.events, unix.FAN_MARK_ADD|unix.FAN_MARK_FILESYSTEM, mask, t.upper, "")
}

// keyOf identifies an open file in the form in which fanotify does.
func (t *tree) keyOf(fd int) (string, error) {
	handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH)
	if err != nil {
		return "", err
	}
	key := make([]byte, 0, keyHeaderSize+handle.Size())
	for _, n := range [...]int32{t.fsid.Val[0], t.fsid.Val[1], int32(handle.Size()), handle.Type()} {
		key = order.AppendUint32(key, uint32(n))
	}
	return string(append(key, handle.Bytes()...)), nil
}

// open opens a directory wherever it is now. It fails with ESTALE once the directory has been removed.
func (d *dir) open() (int, error) {
	key := []byte(d.key)
	handle := unix.NewFileHandle(int32(order.Uint32(key[keyHeaderSize-4:])), key[keyHeaderSize:])
	return unix.OpenByHandleAt(d.tree.upper, handle, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOATIME|unix.O_CLOEXEC)
}

// readEvents notes the queued events, except those of the thread ownThread, and returns how many bytes it has read. It stops at
// what was queued when it was called, so a busy workload cannot keep it reading.
func (s *Set) readEvents(ownThread int) (total int) {
	if s.closed {
		return 0
	}
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // It is the clock that files get their times from, and never fails.
	s.eventsUntil = now.Nano()
	// The kernel counts each queued event as the size of its metadata.
	queued, _ := unix.IoctlGetUint32(s.events, unix.TIOCINQ)
	if queued == 0 {
		return 0
	}
	buf := make([]byte, min(32<<10, 512+8*int(queued)))
	for left := int(queued) / metadataSize; left > 0; {
		n, err := unix.Read(s.events, buf)
		if err != nil {
			break
		}
		total += n
		for events := buf[:n]; len(events) > 0; left-- {
			event := events[:order.Uint32(events)]
			events = events[len(event):]
			if thread := int(order.Uint32(event[20:])); thread != ownThread || ownThread == 0 {
				s.note(order.Uint64(event[8:]), event[metadataSize:])
			}
		}
	}
	return total
}

func (s *Set) note(mask uint64, records []byte) {
	if mask&unix.FAN_Q_OVERFLOW != 0 {
		for _, t := range s.trees {
			t.failure = errors.New("the guest's kernel has lost events")
		}
	}
	var d *dir
	var f *file
	var name, fileKey []byte
	for len(records) > 0 {
		kind, record := records[0], records[infoHeaderSize:order.Uint16(records[2:])]
		records = records[infoHeaderSize+len(record):]
		key := record[:keyHeaderSize+order.Uint32(record[8:])]
		switch kind {
		case unix.FAN_EVENT_INFO_TYPE_FID:
			f, fileKey = s.files[string(key)], key
		case unix.FAN_EVENT_INFO_TYPE_DFID_NAME:
			d = s.dirs[string(key)] // A directory that the host lacks is read in full once its parent's entry is sent.
			name, _, _ = bytes.Cut(record[len(key):], []byte{0})
		}
	}
	c := changeOf(mask)
	if f != nil {
		c = f.note(c)
		if c&attributes != 0 && name != nil {
			f.noteAttributes()
		}
	}
	if d != nil && (c&^closed != 0 || c != 0 && d.dirty[string(name)] != 0) {
		d.mark(string(name), c)
	}
	if f == nil && fileKey != nil {
		s.noteUnknownFile(fileKey, d, name, c)
	}
}

// noteUnknownFile follows a file that gets a second name, is written under that name, and loses it again, all between two
// rounds. The name that the host has is reported only with new attributes.
func (s *Set) noteUnknownFile(key []byte, d *dir, name []byte, c change) {
	if c&modified != 0 {
		for _, t := range s.trees {
			for _, places := range t.onlyAttributes {
				if p, found := places[string(key)]; found && !p.dir.dropped {
					p.dir.mark(p.name, modified)
				}
			}
		}
	} else if d != nil && d.dirty[string(name)] == attributes {
		places := &d.tree.onlyAttributes[0]
		if *places == nil {
			*places = map[string]place{}
		}
		(*places)[string(key)] = place{d, string(name)}
	}
}

func changeOf(mask uint64) (c change) {
	if mask&unix.FAN_ATTRIB != 0 {
		c |= attributes
	}
	if mask&nameEvents != 0 {
		c |= created
	}
	if mask&unix.FAN_MODIFY != 0 {
		c |= modified
	}
	if mask&unix.FAN_CLOSE_WRITE != 0 {
		c |= closed
	}
	if mask&(unix.FAN_CREATE|unix.FAN_MOVED_TO) != 0 && mask&unix.FAN_ONDIR != 0 {
		c |= gotDir
	}
	if mask&unix.FAN_MOVED_TO != 0 && mask&unix.FAN_ONDIR != 0 {
		c |= movedDir
	}
	return c
}
