package layer

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
)

// messageCost is the most that a message can take beyond its data: a block at either end, or an inode and a directory's block.
const messageCost = 8 << 10

// quota holds a layer to its MaxBytes. It adds up what each change may take, and measures the layer only when that sum is too high.
type quota struct {
	measured bool
	// used is an upper bound, and includes incoming: the part that a file without a name takes.
	used, incoming int64
	// patched is the size of the file that is being patched, until that has been added to used.
	patched int64
	// exceeded is true from a measurement that was too high until the guest next removes something.
	exceeded bool
}

// admit refuses a change for which the layer has no room.
func (l *layer) admit(m *treesync.Message) error {
	q, cost := &l.quota, int64(messageCost+len(m.Data))
	switch {
	case l.MaxBytes == 0 || m.Op == treesync.End:
		return nil
	case m.Op == treesync.Remove || m.Op == treesync.Dir && m.Has(treesync.Fresh):
		q.exceeded = false
	}
	for _, x := range m.Attr.Xattrs {
		cost += int64(len(x.Value))
	}
	if m.Op != treesync.Data && m.Op != treesync.Hole {
		if q.incoming, q.patched = 0, 0; m.Op == treesync.File && m.Has(treesync.Patch) {
			q.patched = min(m.Attr.Size, l.MaxBytes)
		}
	} else if q.incoming+cost > treesync.MaxHeldPatch { // The file is copied, and a hard link may keep the original.
		cost, q.patched = cost+q.patched, 0
	}
	if q.incoming += messageCost/2 + int64(len(m.Data)); m.Op == treesync.Remove {
		q.used += cost
		return nil
	}
	if !q.exceeded && (!q.measured || q.used+cost > l.MaxBytes) {
		q.measured, q.used = true, diskUse(l.receiver.Upper, ".", map[uint64]bool{})+q.incoming
		q.exceeded = q.used > l.MaxBytes
	}
	if q.exceeded {
		return fmt.Errorf("write more than %d MiB for this root: %w", l.MaxBytes>>20, unix.EDQUOT)
	}
	q.used += cost
	return nil
}

// diskUse returns the bytes that a file or a tree takes. linked holds the files with several names that have been counted.
func diskUse(parent int, name string, linked map[uint64]bool) int64 {
	const inodeSize = 256
	var st unix.Stat_t
	if unix.Fstatat(parent, name, &st, unix.AT_SYMLINK_NOFOLLOW) != nil || linked[st.Ino] {
		return 0
	}
	bytes := st.Blocks*512 + inodeSize
	if st.Mode&unix.S_IFMT != unix.S_IFDIR {
		if st.Nlink > 1 {
			linked[st.Ino] = true
		}
		return bytes
	}
	fd, err := treesync.OpenDir(parent, name)
	if err == unix.EMFILE {
		return 1 << 50 // A guest must not hide files by nesting them deeper than the server can follow.
	}
	defer treesync.Close(fd)
	names, _ := treesync.Names(fd)
	for _, name := range names {
		bytes = min(bytes+diskUse(fd, name, linked), 1<<50)
	}
	return bytes
}
