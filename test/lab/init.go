package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// rootTag names the virtio-fs share that holds the machine's root directory.
const rootTag = "machine"

// runInit makes the machine's files the lab's root, and serves the link. It does not reap orphans, because test/env/enter runs
// the command in a PID namespace with a separate init process.
func runInit() error {
	if err := loadModules("/modules"); err != nil {
		return err
	}
	modprobe, err := os.ReadFile("/modprobe")
	if err != nil {
		return err
	}
	if err := switchRoot(); err != nil {
		return err
	}
	err = errors.Join(
		// The kernel loads all other modules when it needs them, from the cache rather than from /lib/modules.
		os.WriteFile("/run/modprobe", modprobe, 0o755),
		os.WriteFile("/proc/sys/kernel/modprobe", []byte("/run/modprobe"), 0),
		os.Symlink("/proc/self/fd", "/dev/fd"),
		os.Symlink("/proc/self/fd/0", "/dev/stdin"),
		os.Symlink("/proc/self/fd/1", "/dev/stdout"),
		os.Symlink("/proc/self/fd/2", "/dev/stderr"),
		os.Chmod("/dev/net/tun", 0o666),
		unix.Sethostname([]byte("lab")),
		// The kernel's default is 4096. This is the limit that systemd would set.
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 19, Max: 1 << 19}),
	)
	if err != nil {
		return err
	}
	port, err := openPort()
	if err != nil {
		return err
	}
	return serve(port)
}

// loadModules loads every file in dir, in the order of their names.
func loadModules(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		image, err := os.ReadFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		if err := unix.InitModule(image, ""); err != nil {
			return fmt.Errorf("loading module %s: %w", entry.Name(), err)
		}
	}
	return nil
}

func switchRoot() error {
	const root = "/machine"
	for _, m := range []struct{ source, target, kind, options string }{
		{rootTag, "", "virtiofs", ""},
		{"proc", "/proc", "proc", ""},
		{"sysfs", "/sys", "sysfs", ""},
		{"cgroup2", "/sys/fs/cgroup", "cgroup2", "favordynmods"},
		{"devtmpfs", "/dev", "devtmpfs", ""},
		{"devpts", "/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"},
		{"tmpfs", "/dev/shm", "tmpfs", ""},
		{"tmpfs", "/run", "tmpfs", "mode=755"},
	} {
		if err := os.MkdirAll(root+m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, root+m.target, m.kind, 0, m.options); err != nil {
			return fmt.Errorf("mounting %s: %w", m.source, err)
		}
	}
	// After a plain chroot pivot_root fails, and both runc and the jailer need pivot_root.
	if err := errors.Join(os.Chdir(root), unix.Mount(".", "/", "", unix.MS_MOVE, "")); err != nil {
		return fmt.Errorf("moving the root: %w", err)
	}
	return unix.Chroot(".")
}

// openPort waits for the serial port, which the kernel announces from a work queue.
func openPort() (*os.File, error) {
	for range 600 {
		entries, err := os.ReadDir("/dev")
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			if strings.HasPrefix(entry.Name(), "vport") {
				return os.OpenFile("/dev/"+entry.Name(), os.O_RDWR, 0)
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
	return nil, errors.New("the virtio serial port did not appear")
}
