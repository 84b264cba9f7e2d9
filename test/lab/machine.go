package main

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Hardening is off because it protects nothing under emulation, and slows every system call and page fault. Stall detection is
// off because stalls are normal under emulation, and the watchdog on the machine catches real hangs.
//
// init_on_alloc must stay on. QEMU does not see virtiofsd's writes to memory, and would run code that it translated
// from a page's earlier content, unless the CPU has cleared the page first.
const kernelArgs = "console=ttyS0 quiet panic=-1 no_timer_check tsc=reliable mitigations=off nokaslr init_on_alloc=1 " +
	"randomize_kstack_offset=off audit=0 apparmor=0 lsm=capability,landlock,yama nowatchdog cryptomgr.notests " +
	"rcupdate.rcu_cpu_stall_suppress=1"

// machine is the lab as seen from outside: QEMU, and the virtiofsd that shows it our files.
type machine struct {
	hostDir, bootDir, disk string
	memoryMiB              int
	watchdog               time.Duration
}

func (m *machine) run(args []string) (int, error) {
	// The kernel sends the parent-death signal when the thread that started the child ends.
	runtime.LockOSThread()
	dir, err := os.Getwd()
	if err != nil {
		return 0, err
	}
	log, err := newLog()
	if err != nil {
		return 0, err
	}
	files, filesConn, err := connectedListener()
	if err != nil {
		return 0, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	conn, err := net.FileConn(os.NewFile(uintptr(pair[0]), "link"))
	if err != nil {
		return 0, err
	}

	// The lab runs only this project's tests, as root. It is not confined: it has the access that they would have on the machine.
	virtiofsd, err := m.start("usr/libexec/virtiofsd", log, []*os.File{files},
		"--fd=3", "--shared-dir=/", "--sandbox=none", "--seccomp=none", "--cache=always", "--xattr",
		"--inode-file-handles=prefer", "--rlimit-nofile=0", "--log-level=error")
	if err != nil {
		return 0, err
	}
	defer stop(virtiofsd)
	qemu, err := m.start("usr/bin/qemu-system-x86_64", log, []*os.File{filesConn, os.NewFile(uintptr(pair[1]), "port")},
		m.qemuArgs()...)
	if err != nil {
		return 0, err
	}
	defer stop(qemu)

	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGHUP, unix.SIGINT, unix.SIGQUIT, unix.SIGTERM)
	cmd := command{Args: args, Env: os.Environ(), Dir: dir}
	status, err := drive(conn, cmd, stdio{os.Stdin, os.Stdout, os.Stderr}, signals, m.watchdog)
	if err != nil {
		return 0, fmt.Errorf("%w. The end of its console and of QEMU's output:\n%s", err, tail(log))
	}
	return status, nil
}

func (m *machine) qemuArgs() []string {
	return []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none", "-serial", "stdio",
		"-L", filepath.Join(m.hostDir, "usr/share/qemu"), "-L", filepath.Join(m.hostDir, "usr/share/seabios"),
		// With two CPUs, QEMU's emulation of nested virtualisation crashes or hangs in many runs.
		"-machine", "q35,memory-backend=ram,sata=off,smbus=off,i8042=off", "-accel", "tcg", "-smp", "1",
		// With erms and fsrm, kernels clear and copy pages byte by byte, which is fast on hardware but very slow in the emulator.
		"-cpu", "max,erms=off,fsrm=off",
		"-object", fmt.Sprintf("memory-backend-memfd,id=ram,size=%dM,share=on", m.memoryMiB),
		"-kernel", filepath.Join(m.bootDir, "vmlinuz"), "-initrd", filepath.Join(m.bootDir, "initramfs.cpio"),
		"-append", kernelArgs,
		"-drive", "if=virtio,format=raw,snapshot=on,file=" + strings.ReplaceAll(m.disk, ",", ",,"),
		"-chardev", "socket,id=files,fd=3", "-device", "vhost-user-fs-pci,chardev=files,tag=" + rootTag,
		"-chardev", "socket,id=link,fd=4", "-device", "virtio-serial-pci,max_ports=2",
		"-device", "virtserialport,chardev=link,nr=1",
	}
}

// start runs a Debian 13 program with that release's loader and libraries. It passes files as descriptors 3 and up, and closes
// them in this process.
func (m *machine) start(program string, log *os.File, files []*os.File, args ...string) (*exec.Cmd, error) {
	libraries := filepath.Join(m.hostDir, "usr/lib/x86_64-linux-gnu")
	cmd := exec.Command(filepath.Join(libraries, "ld-linux-x86-64.so.2"),
		append([]string{"--library-path", libraries, filepath.Join(m.hostDir, program)}, args...)...)
	// QEMU keeps the lab's disk writes in an unlinked file in TMPDIR, and /tmp may be in memory.
	cmd.Env = []string{"QEMU_MODULE_DIR=" + filepath.Join(libraries, "qemu"), "TMPDIR=" + filepath.Dir(m.disk)}
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = log, log, files
	// A new session keeps Ctrl-C away from the program, and an empty network namespace keeps it off the network.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: unix.SIGKILL, Cloneflags: unix.CLONE_NEWNET}
	err := cmd.Start()
	for _, f := range files {
		err = errors.Join(err, f.Close())
	}
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", filepath.Base(program), err)
	}
	return cmd, nil
}

func stop(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// connectedListener returns a listening socket with one pending connection, and the client end of that connection, because
// virtiofsd can only accept. The socket file is removed before the return, so nothing else can connect.
func connectedListener() (listener, client *os.File, err error) {
	dir, err := os.MkdirTemp("/run", "agentvm-lab")
	if err != nil {
		return nil, nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	addr := &net.UnixAddr{Net: "unix", Name: filepath.Join(dir, "socket")}
	l, err := net.ListenUnix("unix", addr)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = l.Close() }()
	c, err := net.DialUnix("unix", nil, addr)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = c.Close() }()
	if listener, err = l.File(); err != nil {
		return nil, nil, err
	}
	client, err = c.File()
	return listener, client, err
}

// newLog returns an anonymous file for the console output, which needs no clean-up.
func newLog() (*os.File, error) {
	fd, err := unix.MemfdCreate("lab-console", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "console"), nil
}

func tail(log *os.File) []byte {
	info, err := log.Stat()
	if err != nil {
		return nil
	}
	buf := make([]byte, min(info.Size(), 6000))
	n, _ := log.ReadAt(buf, info.Size()-int64(len(buf)))
	return buf[:n]
}
