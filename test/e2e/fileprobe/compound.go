//go:build e2e

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// runCompound runs the commands that make several system calls.
func runCompound(verb string, w words) (string, error) {
	switch verb {
	case "count": // LOCK FILE TIMES
		return "", count(w[0], w[1], w.number(2))
	case "lines": // HANDLE LETTER SIZE TIMES
		line := []byte(strings.Repeat(w[1], w.number(2)-1) + "\n")
		for range w.number(3) {
			if n, err := unix.Write(w.fd(), line); n != len(line) {
				return "", errors.Join(err, errors.New("a short write"))
			}
		}
		return "", nil
	case "open-all": // DIRECTORY
		entries, err := os.ReadDir(w[0])
		for _, e := range entries {
			_, failure := os.ReadFile(w[0] + "/" + e.Name())
			err = errors.Join(err, failure)
		}
		return "", err
	case "become": // UID GID
		return "", errors.Join(unix.Setgroups(nil), unix.Setgid(w.number(1)), unix.Setuid(w.number(0)))
	case "grant": // NAME access|default UID
		return "", unix.Setxattr(w[0], "system.posix_acl_"+w[1], acl(w.number(2)), 0)
	case "statx":
		var st unix.Statx_t
		const asked = unix.STATX_BASIC_STATS | unix.STATX_BTIME | unix.STATX_DIOALIGN
		err := unix.Statx(unix.AT_FDCWD, w[0], 0, asked, &st)
		return fmt.Sprintf("mask %x, born %d.%09d, attributes %x of %x, aligned %d %d, device %d:%d", st.Mask&asked, st.Btime.Sec, st.Btime.Nsec,
			st.Attributes, st.Attributes_mask&^unix.STATX_ATTR_WRITE_ATOMIC, st.Dio_mem_align, st.Dio_offset_align, st.Rdev_major, st.Rdev_minor), err
	case "watch": // NAME
		return "", watch(w[0])
	case "events": // COUNT
		return events(w.number(0))
	}
	return runBulk(verb, w)
}

// count increments the number in one file, under a lock on another. It replaces the file by a rename each time.
func count(lock, file string, times int) error {
	for range times {
		fd, err := unix.Open(lock, unix.O_RDWR|unix.O_CREAT, 0o666)
		if err == nil {
			err = unix.Flock(fd, unix.LOCK_EX)
		}
		for err == unix.EINTR {
			err = unix.Flock(fd, unix.LOCK_EX)
		}
		text, readErr := os.ReadFile(file)
		n, parseErr := strconv.Atoi(string(text))
		next := []byte(strconv.Itoa(n + 1))
		if n%2 == 0 {
			err = errors.Join(err, os.WriteFile(file, next, 0o666))
		} else {
			err = errors.Join(err, os.WriteFile(file+".new", next, 0o666), os.Rename(file+".new", file))
		}
		if err := errors.Join(err, readErr, parseErr, unix.Close(fd)); err != nil {
			return err
		}
	}
	return nil
}

// acl is u::rwx,u:UID:rwx,g::---,m::rwx,o::--- as the kernel stores it.
func acl(uid int) []byte {
	list := binary.LittleEndian.AppendUint32(nil, 2)
	for _, entry := range [][3]int{{0x01, 7, -1}, {0x02, 7, uid}, {0x04, 0, -1}, {0x10, 7, -1}, {0x20, 0, -1}} {
		list = binary.LittleEndian.AppendUint16(binary.LittleEndian.AppendUint16(list, uint16(entry[0])), uint16(entry[1]))
		list = binary.LittleEndian.AppendUint32(list, uint32(entry[2]))
	}
	return list
}

var (
	inotify    = -1
	watched    = map[int32]string{}
	eventNames = map[uint32]string{
		unix.IN_CREATE: "create", unix.IN_MODIFY: "modify", unix.IN_ATTRIB: "attrib", unix.IN_MOVED_FROM: "from", unix.IN_MOVED_TO: "to",
		unix.IN_DELETE: "delete", unix.IN_DELETE_SELF: "gone", unix.IN_MOVE_SELF: "moved", unix.IN_CLOSE_WRITE: "close",
		unix.IN_IGNORED: "ignored", unix.IN_Q_OVERFLOW: "overflow", unix.IN_CREATE | unix.IN_ISDIR: "mkdir",
	}
)

func watch(name string) (err error) {
	if inotify < 0 {
		if inotify, err = unix.InotifyInit1(0); err != nil {
			return err
		}
	}
	wd, err := unix.InotifyAddWatch(inotify, name, unix.IN_ALL_EVENTS&^(unix.IN_OPEN|unix.IN_ACCESS|unix.IN_CLOSE_NOWRITE))
	watched[int32(wd)] = name
	return err
}

// events waits for at least the given number of inotify events, and lists all that it has read. "=" marks the second half of a
// rename.
func events(least int) (string, error) {
	var seen []string
	var cookie uint32
	for buf := make([]byte, 4096); len(seen) < least; {
		n, err := unix.Read(inotify, buf)
		if err != nil {
			return "", err
		}
		for rest := buf[:n]; len(rest) > 0; {
			var e unix.InotifyEvent
			_, _ = binary.Decode(rest, binary.NativeEndian, &e) // The kernel writes whole events.
			name := string(bytes.TrimRight(rest[unix.SizeofInotifyEvent:][:e.Len], "\x00"))
			rest = rest[unix.SizeofInotifyEvent+e.Len:]
			text := eventNames[e.Mask] + ":" + strings.TrimSuffix(watched[e.Wd]+"/"+name, "/")
			if e.Cookie != 0 && e.Cookie == cookie {
				text = "=" + text
			}
			seen, cookie = append(seen, text), e.Cookie
		}
	}
	return strings.Join(seen, " "), nil
}
