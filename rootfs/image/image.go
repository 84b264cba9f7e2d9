// Package image turns a container's overlay root on the host into the read-only EROFS disks of a block root.
//
// The image's layers become one file, which all its containers share. What a container has of its own becomes a
// second, on top. The package has its own writer because go-erofs 0.3.1 cannot make hard links, and mkfs.erofs would
// be one more program for each node to install.
package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// DiskName is the file at the top of Root.Upper that holds the guest's writes. It is no part of the container's files.
const DiskName = ".agentvm-disk"

// OwnName is the name of the disk that has the container's own files, if it has any.
const OwnName = "container.erofs"

// Disks returns at most `most` EROFS files, top layer first, for the guest to stack as overlayfs lowerdirs. dir is a
// new directory on the cache's filesystem, which the caller removes. The files are in it, except for the layers of the
// EROFS snapshotter, which keep their paths and modes.
func (c Cache) Disks(ctx context.Context, root Root, most int, dir string) ([]string, error) {
	if most < 1 {
		return nil, errors.New("the VM has no disk to spare for the image")
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	changed, err := root.changed()
	if err != nil {
		return nil, err
	}
	var disks []string
	if changed {
		own := filepath.Join(dir, OwnName)
		if err := writeOwn(ctx, root, most == 1, own); err != nil {
			return nil, fmt.Errorf("make a disk of the container's own files: %w", err)
		}
		if disks = append(disks, own); most == 1 {
			return disks, nil
		}
	}
	if blobs := root.blobs(); len(blobs) > 0 && len(disks)+len(blobs) <= most {
		return append(disks, blobs...), nil
	}
	flat := filepath.Join(dir, imageFile)
	if err := c.link(ctx, root, flat); err != nil {
		return nil, fmt.Errorf("make a disk of the image: %w", err)
	}
	return append(disks, flat), nil
}

// changed reports whether the container has files of its own.
func (r Root) changed() (bool, error) {
	if len(r.own) > 1 {
		return true, nil
	}
	entries, err := os.ReadDir(r.Upper)
	return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return e.Name() != DiskName }), err
}

// blobs returns the image's layers as EROFS files, if the guest can mount every one.
func (r Root) blobs() (paths []string) {
	for _, l := range r.image {
		if !l.portable {
			return nil
		}
		paths = append(paths, l.Path)
	}
	return paths
}

// writeOwn writes the container's own layers, and with them the image if there is to be no other disk. The file does
// not outlive a crash, so it is not synced.
func writeOwn(ctx context.Context, root Root, withImage bool, path string) error {
	w := walker{ctx: ctx, omit: DiskName, userXattr: root.userXattr()}
	return writeDisk(path, func(d *disk) (*node, error) {
		w.content = d.addContent
		if withImage {
			return w.merged(slices.Concat(root.own, root.imageDirs()), root.features, filepath.Dir(path))
		}
		return w.stacked(root.own)
	})
}
