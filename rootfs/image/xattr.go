package image

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	maxXattrBytes   = 64 << 10 // the kernel's limit on a value, and on a list of names
	xattrHeaderSize = 12
	overlayPrefix   = "trusted.overlay."
)

// xattrPrefixes are the name prefixes that EROFS can store, each at its on-disk index.
var xattrPrefixes = [...]string{1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security."}

type xattr struct{ name, value string }

func prefixIndex(name string) int {
	return slices.IndexFunc(xattrPrefixes[:], func(prefix string) bool { return prefix != "" && strings.HasPrefix(name, prefix) })
}

// xattrs returns a file's extended attributes, without those that the guest's overlayfs would act on. If raw is set, the file is
// in an unmerged layer, and the host's overlayfs markers are interpreted.
func (w *walker) xattrs(path string, raw bool) (xattrs []xattr, opaque bool, err error) {
	size, err := unix.Listxattr(path, w.buffer)
	if errors.Is(err, unix.ENOTSUP) || err == nil && size == 0 {
		return nil, false, nil
	} else if err != nil {
		return nil, false, fmt.Errorf("list its attributes: %w", err)
	}
	markerPrefix := overlayPrefix
	if w.userXattr {
		markerPrefix = "user.overlay."
	}
	for _, name := range slices.Sorted(strings.SplitSeq(string(w.buffer[:size-1]), "\x00")) {
		if prefixIndex(name) < 0 || name == "security.selinux" { // The label is the host's, not the image's.
			continue
		}
		size, err := unix.Getxattr(path, name, w.buffer)
		if errors.Is(err, unix.ENODATA) {
			continue
		} else if err != nil {
			return nil, false, fmt.Errorf("read its attribute %q: %w", name, err)
		}
		value := string(w.buffer[:size])
		switch {
		case raw && name == markerPrefix+"opaque":
			opaque = value == "y"
		case raw && (name == markerPrefix+"redirect" || name == markerPrefix+"metacopy"):
			return nil, false, errors.New("overlayfs keeps its content in the image, since it was renamed or changed " +
				"on the host: a block root needs a new container")
		case !strings.HasPrefix(name, markerPrefix) && !strings.HasPrefix(name, overlayPrefix):
			xattrs = append(xattrs, xattr{name, value})
			if err := w.chargeMemory(entryCost/4 + len(name) + size); err != nil {
				return nil, false, err
			}
		}
	}
	return xattrs, opaque, nil
}

func (n *node) markOpaque(at *position) {
	at.opaque = true
	n.xattrs = append(n.xattrs, xattr{overlayPrefix + "opaque", "y"})
	slices.SortFunc(n.xattrs, func(a, b xattr) int { return strings.Compare(a.name, b.name) })
}

// encodeXattrs returns the attribute area that follows an inode, and the value for the inode's i_xattr_icount.
func encodeXattrs(xattrs []xattr) (encoded []byte, count uint16, err error) {
	if len(xattrs) == 0 {
		return nil, 0, nil
	}
	encoded = make([]byte, xattrHeaderSize)
	for _, x := range xattrs {
		index := prefixIndex(x.name)
		suffix := x.name[len(xattrPrefixes[index]):]
		encoded = le.AppendUint16(append(encoded, byte(len(suffix)), byte(index)), uint16(len(x.value)))
		encoded = append(append(encoded, suffix...), x.value...)
		encoded = append(encoded, zeros[:-len(encoded)&3]...)
		if len(x.value) > math.MaxUint16 || len(encoded)/4 > math.MaxUint16 {
			return nil, 0, fmt.Errorf("a file's attribute %q is too large for EROFS", x.name)
		}
	}
	return encoded, uint16((len(encoded)-xattrHeaderSize)/4 + 1), nil
}
