package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

// Open files count against the limit on cached descriptors. The guest keeps up to maxClosed files held after closing them, and
// the rest of maxOpen is for files in use. The descriptor of any further file can be evicted.
func (l limits) maxOpen() int   { return l.descriptors * 5 / 8 }
func (l limits) maxClosed() int { return l.descriptors / 2 }

// holdOpen keeps a descriptor of a file that the guest is opening, so that the file outlives its name.
func (fs *filesystem) holdOpen(id uint64, _ []byte) ([]uint64, fuse.Status) {
	return []uint64{uint64(fs.limits.maxClosed())}, fs.with(id, func(n *node) error { return fs.addHolds(n, 1) })
}

func (fs *filesystem) countHolds(_ uint64, body []byte) ([]uint64, fuse.Status) {
	if len(body) < 8 {
		return nil, fuse.EINVAL
	}
	for id := range slices.Chunk(body[8:], 8) {
		fs.with(firstNumber(id), func(n *node) error { return fs.addHolds(n, int64(firstNumber(body))) }) // The node may be gone.
	}
	return nil, fuse.OK
}

func (fs *filesystem) addHolds(n *node, change int64) error {
	if n.key.kind != unix.S_IFREG {
		return unix.EINVAL
	}
	if change > 0 {
		if err := fs.keepDescriptor(n); err != nil {
			return err
		}
	}
	n.holds += change
	if n.fd >= 0 && (n.fdReason == inCache || n.fdReason == whileOpen) {
		fs.cache(n, fs.detach(n))
	}
	return nil
}
