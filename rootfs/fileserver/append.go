package fileserver

import (
	"io"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// maxGathered bounds the pieces of appends that wait for their rest, in all files together.
const maxGathered = 8 << 20

// appendWhole gathers the pieces of one write and appends them with one call, so that no other writer comes between them.
func (fs *filesystem) appendWhole(id uint64, body []byte) ([]uint64, fuse.Status) {
	if len(body) < 8 {
		return nil, fuse.EINVAL
	}
	data, gathered := body[8:], false
	var earlier []byte
	defer func() { // The pieces count until they are written.
		fs.mu.Lock()
		defer fs.mu.Unlock()
		fs.gathered -= len(earlier)
	}()
	if status := fs.with(id, func(n *node) error {
		gathered = firstNumber(body)&fuselink.AppendMore != 0 && fs.gathered+len(data) <= maxGathered
		if gathered {
			n.gathered, fs.gathered = append(n.gathered, data...), fs.gathered+len(data)
		} else {
			earlier, n.gathered = n.gathered, nil
		}
		return nil
	}); !status.Ok() || gathered {
		return []uint64{0, 0}, status
	}
	var written int
	var end int64
	status := fs.withData(id, unix.O_WRONLY|unix.O_APPEND, func(fd int) (err error) {
		if written, err = unix.Pwritev2(fd, [][]byte{earlier, data}, -1, 0); err == nil {
			end, err = unix.Seek(fd, 0, io.SeekCurrent)
		}
		return err
	})
	return []uint64{uint64(written), uint64(end)}, status
}

// getsWholeAppends reports whether a node's appends come to appendWhole. An ordinary write then means its offset.
func (fs *filesystem) getsWholeAppends(id uint64) (whole bool) {
	fs.with(id, func(n *node) error {
		whole = fs.extended && !n.key.share.Root
		return nil
	})
	return whole
}
