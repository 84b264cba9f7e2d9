package image

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// makeMask fills the new directory layer so that, as the top layer over image, it replaces each path with an empty file or directory.
// The paths are relative, and lead through no symbolic link.
func makeMask(layer, image string, paths []string) error {
	made := map[string]unix.Stat_t{}
	for _, path := range paths {
		if _, err := os.Lstat(filepath.Join(image, path)); err != nil {
			continue // It is only in the writable layer.
		}
		var chain []string
		for p := path; p != "."; p = filepath.Dir(p) {
			chain = append(chain, p)
		}
		for _, p := range slices.Backward(append(chain, ".")) {
			if _, done := made[p]; done {
				continue
			}
			var st unix.Stat_t
			if err := unix.Lstat(filepath.Join(image, p), &st); err != nil {
				return err
			}
			if err := makeEmpty(filepath.Join(layer, p), &st, p == path); err != nil {
				return err
			}
			if made[p] = st; st.Mode&unix.S_IFMT != unix.S_IFDIR {
				break
			}
		}
	}
	for p, st := range made {
		if err := unix.UtimesNano(filepath.Join(layer, p), []unix.Timespec{st.Atim, st.Mtim}); err != nil {
			return err
		}
	}
	return nil
}

// makeEmpty makes an empty file or directory like another. An opaque directory hides what the layers below have in it.
func makeEmpty(path string, like *unix.Stat_t, opaque bool) (err error) {
	if like.Mode&unix.S_IFMT != unix.S_IFDIR {
		err = unix.Mknod(path, unix.S_IFREG, 0)
	} else if err = unix.Mkdir(path, 0); err == nil && opaque {
		err = unix.Setxattr(path, "trusted.overlay.opaque", []byte("y"), 0)
	}
	if err != nil {
		return err
	}
	return errors.Join(unix.Chown(path, int(like.Uid), int(like.Gid)), unix.Chmod(path, like.Mode&0o7777))
}
