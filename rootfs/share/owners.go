package share

import (
	"errors"
	"fmt"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// overflowID is the ID of an owner that has no mapping.
const overflowID = 65534

// Owners maps the users and groups on a disk to the IDs that the guest's kernel sees.
type Owners struct {
	UIDs, GIDs []specs.LinuxIDMapping
	// Recursive maps the mounts below the share's source too.
	Recursive bool
}

// Map returns the owner of a file as the guest sees it. A nil receiver changes nothing.
func (o *Owners) Map(uid, gid uint32) (uint32, uint32) {
	if o == nil {
		return uid, gid
	}
	return mapID(o.UIDs, uid), mapID(o.GIDs, gid)
}

func mapID(mappings []specs.LinuxIDMapping, id uint32) uint32 {
	for _, m := range mappings {
		if id >= m.ContainerID && id-m.ContainerID < m.Size {
			return m.HostID + id - m.ContainerID
		}
	}
	return overflowID
}

func formatMappings(mappings []specs.LinuxIDMapping) string {
	var parts []string
	for _, m := range mappings {
		parts = append(parts, fmt.Sprintf("%d:%d:%d", m.ContainerID, m.HostID, m.Size))
	}
	return strings.Join(parts, ",")
}

// mapOwners turns a detached mount into an ID-mapped mount.
func (s *Server) mapOwners(mount int, o *Owners) error {
	if o == nil {
		return nil
	}
	namespace, err := s.options.UserNamespace(formatMappings(o.UIDs), formatMappings(o.GIDs))
	if err != nil {
		return err
	}
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())}
	flags := uint(unix.AT_EMPTY_PATH)
	if o.Recursive {
		flags |= unix.AT_RECURSIVE
	}
	return errors.Join(unix.MountSetattr(mount, "", flags, &attr), namespace.Close())
}
