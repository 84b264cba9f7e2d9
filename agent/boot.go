package agent

import (
	"encoding/binary"
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/agent/fuserelay"
	"github.com/agentvm/agentvm/internal/wire"
)

const (
	cgroupRoot = "/sys/fs/cgroup"

	// openFiles is the RLIMIT_NOFILE that a container inherits if its spec sets none, as it would from containerd.
	openFiles = 1 << 20
)

// sysctls raise the limits of a small VM to what a container would get on a large host.
var sysctls = map[string]string{
	"fs/nr_open":  "1073741816",
	"fs/file-max": "1073741816",
	// The container's limit then applies when memory is used, and not when it is reserved.
	"vm/overcommit_memory":        "1",
	"fs/inotify/max_user_watches": "524288",
}

// boot turns the bare initramfs into a system in which crun can run.
func boot() error {
	if err := remountRoot(); err != nil {
		return fmt.Errorf("remount the root: %w", err)
	}
	const plain = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	for _, m := range []struct {
		fs, dir string
		flags   uintptr
	}{
		{"proc", "/proc", plain},
		{"sysfs", "/sys", plain},
		{"cgroup2", cgroupRoot, plain},
		{"devtmpfs", "/dev", unix.MS_NOSUID},
		{"tmpfs", "/run", 0},
		{"tmpfs", "/tmp", plain},
	} {
		if err := unix.Mount(m.fs, m.dir, m.fs, m.flags, ""); err != nil {
			return fmt.Errorf("mount %s: %w", m.dir, err)
		}
	}
	for _, dir := range []string{
		wire.SharesDir, wire.ImagesDir, wire.VolumesDir, wire.DisksDir, wire.RootsDir, wire.BundlesDir, cgroupRoot + wire.CgroupParent,
	} {
		if err := os.Mkdir(dir, 0o755); err != nil {
			return err
		}
	}
	for _, dir := range []string{cgroupRoot, cgroupRoot + wire.CgroupParent} {
		if err := os.WriteFile(dir+"/cgroup.subtree_control", []byte("+cpu +cpuset +io +memory +pids"), 0); err != nil {
			return err
		}
	}
	for key, value := range sysctls {
		if err := os.WriteFile("/proc/sys/"+key, []byte(value), 0); err != nil {
			return err
		}
	}
	if err := unix.Mount("fusectl", fuserelay.ControlDir, "fusectl", 0, ""); err != nil {
		return err
	}
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: openFiles, Max: openFiles})
}

// remountRoot moves into a read-only bind mount of the initramfs. pivot_root refuses to leave the initramfs itself, and crun
// copies its binary on every run unless the binary is on a read-only mount.
func remountRoot() error {
	if err := unix.Mount("/", "/tmp", "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := unix.Chdir("/tmp"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	return unix.Mount("", "/", "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, "")
}

// reseed adds entropy to the kernel's random number generator, and reseeds it at once. Until then, all guests restored from one
// snapshot produce the same numbers.
func reseed(entropy []byte) error {
	fd, err := unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd) //nolint:errcheck // Nothing is buffered.

	// struct rand_pool_info: the bits of entropy, the number of bytes, and the bytes.
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = binary.NativeEndian.AppendUint32(info, uint32(len(entropy)))
	info = append(info, entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return errno
	}
	return unix.IoctlSetInt(fd, unix.RNDRESEEDCRNG, 0)
}
