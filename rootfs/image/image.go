// Package image turns a container's overlay root on the host into the read-only EROFS disks of a block root.
//
// The image's layers become one disk, which all of its containers share. The container's upper layers become a second disk on
// top.
//
// The package contains an EROFS writer because go-erofs 0.3.1 cannot make hard links: each name gets a separate inode and a copy
// of the content, which multiplies the size of an image such as busybox. mkfs.erofs would be one more program to install on every
// node.
package image

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// DiskName is the file at the top of Root.Upper that holds the guest's writes. It is left out of the container's files.
const DiskName = ".agentvm-disk"

// OwnName is the file name of the disk that contains the container's upper layers, if they are not empty.
const OwnName = "container.erofs"

// Disks returns up to `most` EROFS files, top layer first, for the guest to stack as overlayfs lowerdirs. It creates them in dir,
// a new directory on the cache's filesystem that the caller removes. Layers of the EROFS snapshotter are used in place.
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
		if err := writeContainerDisk(ctx, root, most == 1, own); err != nil {
			return nil, fmt.Errorf("make a disk of the container's own files: %w", err)
		}
		disks = append(disks, own)
		if most == 1 {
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

// changed reports whether the container's upper layers contain any files.
func (r Root) changed() (bool, error) {
	if len(r.own) != 1 || r.own[0] != r.Upper {
		return len(r.own) > 0, nil
	}
	return r.UpperHasFiles()
}

// UpperHasFiles reports whether the container's writable layer on the host contains any of the container's files.
func (r Root) UpperHasFiles() (bool, error) {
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

// writeContainerDisk writes the container's upper layers to a disk, merged with the image if withImage is set. The file is not needed after
// a crash, so it is not synced.
func writeContainerDisk(ctx context.Context, root Root, withImage bool, path string) error {
	w := walker{ctx: ctx, omit: DiskName, userXattr: root.userXattr()}
	return writeDisk(path, func(d *disk) (*node, error) {
		w.content = d.addContent
		if withImage {
			return w.merged(slices.Concat(root.own, root.imageDirs()), root.features, filepath.Dir(path))
		}
		return w.stacked(root.own)
	})
}
