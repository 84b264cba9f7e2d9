package rootfs

import (
	"regexp"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// anonymousVolume matches where Docker and nerdctl keep a volume that has no name, and where containerd keeps an image's VOLUME in
// a pod. The runtime sees only a bind mount.
var anonymousVolume = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`/volumes/([^/]+/)?[0-9a-f]{64}/_data$|/containers/[^/]+/volumes/[0-9a-f]{64}$`)
})

// IsAnonymousVolume reports whether a bind mount is a writable volume that the client has made for this container alone.
func IsAnonymousVolume(s share.Share) bool {
	return !s.Root && !s.ReadOnly && strings.Contains(s.Source, "/volumes/") && anonymousVolume().MatchString(s.Source)
}

// CanWriteBack reports whether files can be written back to a directory, which takes a filesystem that has unnamed files.
func CanWriteBack(dir string) bool {
	fd, err := unix.Open(dir, unix.O_TMPFILE|unix.O_WRONLY|unix.O_CLOEXEC, 0o600)
	if err == nil {
		_ = unix.Close(fd)
	}
	return err == nil || err == unix.ENOSPC || err == unix.EDQUOT
}
