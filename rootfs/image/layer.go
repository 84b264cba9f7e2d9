package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// layer is one of an image's layers.
type layer struct {
	origin
	dir      string // where its files can be read
	portable bool   // Path is an EROFS file that the guest can mount
}

// origin is where a snapshotter keeps a layer: a directory, or an EROFS file, which each container mounts elsewhere.
type origin struct {
	Path string `json:"path"`
	// Stamp distinguishes the layer from a later layer at the same path.
	Stamp string `json:"stamp"`
}

func findLayer(dir string, mounts mountTable) (l layer, err error) {
	l.dir, l.Path = dir, dir
	if isOn(unix.EROFS_SUPER_MAGIC_V1, dir) {
		var direct bool
		if l.Path, direct, err = backingFile(dir, mounts); err != nil {
			return layer{}, err
		}
		l.portable = direct && guestCanMount(l.Path)
	}
	l.Stamp, err = stamp(l.Path)
	return l, err
}

// backingFile finds the file behind an EROFS mount. direct is false under dm-verity, whose checks the guest would bypass by
// mounting the file.
func backingFile(dir string, mounts mountTable) (path string, direct bool, err error) {
	m, err := mounts.at(dir)
	if err != nil {
		return "", false, err
	}
	if m.Major == 0 { // From Linux 6.12, a file is mounted without a device.
		if !filepath.IsAbs(m.Source) {
			return "", false, fmt.Errorf("its source %q is not a file's path", m.Source)
		}
		return m.Source, true, nil
	}
	device := fmt.Sprintf("/sys/dev/block/%d:%d", m.Major, m.Minor)
	below, _ := filepath.Glob(device + "/slaves/*") // The pattern is well formed.
	direct = len(below) == 0
	if !direct {
		device = below[0]
	}
	name, err := os.ReadFile(device + "/loop/backing_file")
	return strings.TrimSuffix(string(name), "\n"), direct, err
}

// guestCanMount reports whether an EROFS file stands alone, and needs no more than Linux 6.12 with LZ4.
func guestCanMount(path string) bool {
	const (
		knownFeatures = 0x7f
		listsCodecs   = 0x02
		lz4           = 0x01
		sectorSize    = 512
	)
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close() //nolint:errcheck // It was only read.
	super := make([]byte, superSize)
	if _, err := f.ReadAt(super, superOffset); err != nil {
		return false
	}
	if info, err := f.Stat(); err != nil || info.Size()%sectorSize != 0 {
		return false
	}
	features, codecs, otherDevices := le.Uint32(super[80:]), le.Uint16(super[84:]), le.Uint16(super[86:])
	return le.Uint32(super) == unix.EROFS_SUPER_MAGIC_V1 && super[12] <= blockBits && otherDevices == 0 &&
		features&^knownFeatures == 0 && (features&listsCodecs == 0 || codecs&^lz4 == 0)
}

// stamp identifies a file by inode and times. It omits the device number, which may change across boots, and prefers the birth
// time to ctime, which a new hard link changes.
func stamp(path string) (string, error) {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat); err != nil {
		return "", &fs.PathError{Op: "statx", Path: path, Err: err}
	}
	born := stat.Btime
	if stat.Mask&unix.STATX_BTIME == 0 {
		born = stat.Ctime
	}
	return fmt.Sprintf("%d %d.%09d %d.%09d", stat.Ino, born.Sec, born.Nsec, stat.Mtime.Sec, stat.Mtime.Nsec), nil
}

// gone reports whether the snapshotter has removed or replaced the layer.
func (o origin) gone() bool {
	now, err := stamp(o.Path)
	return errors.Is(err, fs.ErrNotExist) || err == nil && now != o.Stamp
}
