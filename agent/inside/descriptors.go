package inside

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

func descriptorsOf(pid int) []string {
	paths, _ := filepath.Glob(procOf(pid) + "/fd/*") // The pattern is valid.
	return paths
}

// CheckNotUsing fails if a process has a file on any of the devices open or mapped, or uses it as its root or working directory.
func CheckNotUsing(pid int, devices []uint64) error {
	using := func(path string) error {
		name, _ := os.ReadFile(procOf(pid) + "/comm")
		return fmt.Errorf("%s is using %s, which is a file of the host's: a clone could not have it", strings.TrimSpace(string(name)), path)
	}
	for _, link := range append(descriptorsOf(pid), procOf(pid)+"/cwd", procOf(pid)+"/root") {
		var st unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, link, unix.AT_STATX_DONT_SYNC, 0, &st) == nil &&
			slices.Contains(devices, unix.Mkdev(st.Dev_major, st.Dev_minor)) {
			path, _ := os.Readlink(link)
			return using(path)
		}
	}
	maps, _ := os.ReadFile(procOf(pid) + "/maps") // A zombie has no mappings.
	var spelled []string
	for _, device := range devices {
		spelled = append(spelled, fmt.Sprintf("%02x:%02x", unix.Major(device), unix.Minor(device)))
	}
	for line := range strings.Lines(string(maps)) {
		if fields := strings.Fields(line); len(fields) > 5 && slices.Contains(spelled, fields[3]) {
			return using(strings.Join(fields[5:], " "))
		}
	}
	return nil
}

// ResetConnections resets a process's TCP connections, except over loopback. They belong to the container that was saved, and the
// restored process would otherwise wait minutes for them to time out.
func ResetConnections(pid int) {
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return
	}
	defer unix.Close(process) //nolint:errcheck // It is only a handle.
	for _, link := range descriptorsOf(pid) {
		if target, _ := os.Readlink(link); !strings.HasPrefix(target, "socket:") {
			continue
		}
		number, _ := strconv.Atoi(filepath.Base(link))
		if socket, err := unix.PidfdGetfd(process, number, 0); err == nil {
			if protocol, _ := unix.GetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol == unix.IPPROTO_TCP && hasRemotePeer(socket) {
				var nowhere unix.RawSockaddr // Connecting to AF_UNSPEC resets a TCP socket.
				_, _, _ = unix.Syscall(unix.SYS_CONNECT, uintptr(socket), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
			}
			_ = unix.Close(socket)
		}
	}
}

func hasRemotePeer(socket int) bool {
	switch peer, _ := unix.Getpeername(socket); peer := peer.(type) {
	case *unix.SockaddrInet4:
		return !netip.AddrFrom4(peer.Addr).IsLoopback()
	case *unix.SockaddrInet6:
		return !netip.AddrFrom16(peer.Addr).IsLoopback()
	}
	return false
}
