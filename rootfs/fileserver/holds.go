package fileserver

import (
	"slices"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// maxSentOnOpen is the largest file in a bind whose data goes with the answer to its first open.
const maxSentOnOpen = 64 << 10

// Open files take their descriptors from the cache's limit. The guest leaves up to maxClosed files held after it has
// closed them, and the rest of maxOpen is for those in use. A file beyond that has only the cache.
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
		fs.with(firstNumber(id), func(n *node) error { return fs.addHolds(n, int64(firstNumber(body))) }) // It may be gone.
	}
	return nil, fuse.OK
}

func (fs *filesystem) addHolds(n *node, change int64) error {
	if n.key.kind != unix.S_IFREG {
		return unix.EINVAL
	}
	if change > 0 {
		if err := fs.keep(n); err != nil {
			return err
		}
	}
	n.holds += change
	if n.fd >= 0 && (n.hold == inCache || n.hold == whileOpen) {
		fs.cache(n, fs.detach(n))
	}
	return nil
}

// advanceOnOpen returns the files whose data is worth sending now that n is about to be read. Opening and reading a small
// file then take one request together.
func (fs *filesystem) advanceOnOpen(request fuselink.Request) (wanted []*node) {
	if firstNumber(request.Body())&fuselink.HoldWantsData == 0 {
		return nil
	}
	fs.ahead(request.Node(), func(n *node, fd int, st *unix.Statx_t) {
		if fs.advanceAttributes(n, fd, st); st.Mode&0o111 != 0 {
			fs.advanceCapabilities(n, fd, st)
		}
		if st.Size <= maxSentOnOpen || n.key.share.Root && st.Size <= maxSentFile {
			if wanted = fs.noteRead(n, st, 0); !slices.Contains(wanted, n) {
				wanted = append(wanted, n)
			}
		}
	})
	return wanted
}
