package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// jailID is the same for every VM, because each VM has a separate base directory.
const jailID = "vm"

// jail is the directory that the jailer makes the VMM's root.
type jail string

func (d Driver) newJail(c driver.Config, files map[string]string) (jail, error) {
	j := jail(filepath.Join(c.Dir, filepath.Base(d.Firecracker), jailID, "root"))
	if err := os.MkdirAll(string(j), 0o700); err != nil {
		return "", err
	}
	for name, source := range files {
		if err := j.place(name, source); err != nil {
			return "", err
		}
	}
	for _, slot := range c.Shape.SlotNumbers() {
		if err := errors.Join(j.write(wire.SlotName(slot), nil), os.Chmod(j.path(wire.SlotName(slot)), 0o666)); err != nil {
			return "", err
		}
	}
	return j, nil
}

func (j jail) path(name string) string { return filepath.Join(string(j), name) }

func (j jail) write(name string, content []byte) error {
	return errors.Join(os.WriteFile(j.path(name), content, 0o444), os.Chmod(j.path(name), 0o444))
}

// place puts a read-only file in the jail. It makes a hard link if other users can read but not write the source, or else a copy.
func (j jail) place(name, source string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.Mode().Perm()&0o006 == 0o004 && unix.Linkat(unix.AT_FDCWD, source, unix.AT_FDCWD, j.path(name), unix.AT_SYMLINK_FOLLOW) == nil {
		return nil
	}
	return sparse.CopyFile(context.Background(), j.path(name), source, 0o444)
}

// dial connects to a socket that the VMM made. It does not follow a symlink, because the VMM owns the directory. Connecting
// through a descriptor also avoids the length limit on socket paths.
func (j jail) dial(name string) (*net.UnixConn, error) {
	fd, err := unix.Open(j.path(name), unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the VMM's %s: %w", name, err)
	}
	defer unix.Close(fd) //nolint:errcheck // It is only a path.
	return net.DialUnix("unix", nil, &net.UnixAddr{Name: fmt.Sprintf("/proc/self/fd/%d", fd)})
}
