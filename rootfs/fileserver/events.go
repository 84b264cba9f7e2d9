package fileserver

import (
	"encoding/binary"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// follow starts to pass the host's inotify events for a node on to the guest, where a program is about to watch it.
func (fs *filesystem) follow(id uint64, _ []byte) ([]uint64, fuse.Status) {
	return nil, fs.withFD(id, func(n *node, fd int) error {
		if n.watch == unwatchable {
			n.watch = 0 // There may be room by now.
		}
		// On a network filesystem the host has no events for others' changes either, and in a root they are rare.
		if fs.watch(n); n.watch == unwatchable && raisesEvents(fd) && !n.key.share.Root {
			return unix.ENOSPC // As inotify says when it has no watch left.
		}
		n.followed = true
		return nil
	})
}

// event passes on one that the guest has not caused itself, if it watches the node.
func (b *notices) event(n *node, e hostEvent) {
	if !n.followed {
		return
	}
	b.events = fuselink.AppendHeader(b.events, 16+len(e.name)+1, fuselink.Event, 0)
	b.events = binary.NativeEndian.AppendUint64(b.events, n.id)
	b.events = binary.NativeEndian.AppendUint32(b.events, e.mask)
	b.events = binary.NativeEndian.AppendUint32(b.events, e.cookie)
	b.events = append(append(b.events, e.name...), 0)
}

// reportRemoval ends the guest's watches on a file that has lost its last name. The host's own event for that comes
// only when the server closes its descriptor.
func (fs *filesystem) reportRemoval(b *notices, n *node) {
	if !n.followed || n.fd < 0 {
		return
	}
	if st, err := statFD(n.fd); err == nil && st.Nlink == 0 {
		b.event(n, hostEvent{mask: unix.IN_DELETE_SELF})
		n.followed = false
	}
}
