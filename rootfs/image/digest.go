package image

import (
	"context"
	"crypto/sha256"
	"fmt"
	"hash"
	"io"
	"strings"

	"golang.org/x/sys/unix"
)

// Digest identifies the image's content, without the container's upper layers, as "sha256:HEX". It differs from the registry's
// digest.
func (c Cache) Digest(ctx context.Context, root Root) (string, error) {
	key := root.key()
	if r, err := c.record(key); err == nil {
		return r.Digest, nil
	}
	unlock, err := c.lock(ctx, key)
	if err != nil {
		return "", err
	}
	defer unlock()
	if r, err := c.record(key); err == nil {
		return r.Digest, nil
	}
	c.collect(key)
	buffer := make([]byte, 256<<10)
	tree, err := c.readImage(ctx, root, func(_ *node, content io.Reader) error {
		_, err := io.CopyBuffer(onlyWriter{io.Discard}, content, buffer)
		return err
	})
	if err != nil {
		return "", fmt.Errorf("read the image: %w", err)
	}
	sum := digest(tree)
	return sum, c.saveRecord(key, root, sum)
}

// readImage walks the image, and hashes each file as consume reads it.
func (c Cache) readImage(ctx context.Context, root Root, consume func(*node, io.Reader) error) (*node, error) {
	h := sha256.New()
	w := walker{ctx: ctx, userXattr: root.userXattr(), content: func(n *node, content io.Reader) error {
		h.Reset()
		err := consume(n, io.TeeReader(content, h))
		h.Sum(n.sum[:0])
		return err
	}}
	return w.merged(root.imageDirs(), root.features, c.Dir)
}

// digest omits what differs between unpackers: timestamps, the top directory's attributes, a symlink's mode, which names share an
// inode, and the trusted.* and security.* attributes other than capabilities.
func digest(tree *node) string {
	h := sha256.New()
	hashEntries(h, tree)
	return fmt.Sprintf("sha256:%x", h.Sum(nil))
}

func hashEntries(h hash.Hash, dir *node) {
	for _, e := range dir.entries {
		mode := e.mode
		if e.is(unix.S_IFLNK) {
			mode = unix.S_IFLNK
		}
		// Strings are length-prefixed, because what %q escapes changes with the Unicode version.
		_, _ = fmt.Fprintf(h, "(%d:%s %o %d %d %d %x %d:%s", len(e.name), e.name, mode, e.uid, e.gid, e.rdev, e.sum, len(e.target), e.target)
		for _, x := range e.xattrs {
			if x.name == "security.capability" || strings.HasPrefix(x.name, "user.") || strings.HasPrefix(x.name, "system.") {
				_, _ = fmt.Fprintf(h, " %d:%s %d:%s", len(x.name), x.name, len(x.value), x.value)
			}
		}
		hashEntries(h, e.node)
		_, _ = io.WriteString(h, ")")
	}
}
