package nodeagent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/ops/doctor"
	"github.com/agentvm/agentvm/internal/ops/install"
	"github.com/agentvm/agentvm/internal/settings"
)

// Machine is the Host that this process runs on.
type Machine struct {
	Options install.Options
	Request install.Request
	command string
}

// Install implements Host.
func (m *Machine) Install(ctx context.Context, settings []byte, ranges []netip.Prefix) (err error) {
	m.Request.Settings, m.Request.MoreCIDRs = settings, ranges
	m.command, err = install.Install(ctx, m.Options, m.Request)
	return err
}

// Uninstall implements Host.
func (m *Machine) Uninstall(ctx context.Context) error {
	return install.Uninstall(ctx, m.Options, false)
}

// Settings implements Host.
func (m *Machine) Settings() (settings.Node, error) { return settings.Load(m.Options.Config) }

// Doctor implements Host, with the installed command, which also makes the template that containers will use.
func (m *Machine) Doctor(ctx context.Context) (failures error) {
	cmd := exec.CommandContext(ctx, m.command, "doctor", "--json", "--config="+m.Options.Config)
	// It has a VM to clean up.
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.Stderr = m.Options.Out
	output, err := cmd.Output()
	var results []doctor.Result
	if syntax := json.Unmarshal(output, &results); syntax != nil {
		return fmt.Errorf("run doctor: %w", errors.Join(err, syntax))
	}
	for _, r := range results {
		switch {
		case r.Status == doctor.Fail, r.Status == doctor.Warn && r.Name == doctor.HandlerCheck: // No pod starts without the handler.
			failures = errors.Join(failures, fmt.Errorf("%s: %s: %s", r.Name, r.Detail, r.Fix))
		case r.Status == doctor.Warn:
			_, _ = fmt.Fprintf(m.Options.Out, "warning: %s: %s\n", r.Detail, r.Fix)
		}
	}
	if failures == nil {
		return err
	}
	return failures
}

// RunOnNode runs this program again, in the mount namespace of the node's first process. args is given the path by
// which that run finds the files of this pod.
func RunOnNode(ctx context.Context, args func(podRoot string) []string) error {
	// /proc/PID/root would not do: it follows the first thread, which may be the one that moves.
	root, err := os.Open("/")
	if err != nil {
		return err
	}
	defer root.Close() //nolint:errcheck // It is only a place.
	self := fmt.Sprintf("/proc/%d", os.Getpid())
	cmd := exec.CommandContext(ctx, self+"/exe", args(fmt.Sprintf("%s/fd/%d", self, root.Fd()))...)
	cmd.Args[0], cmd.Stdout, cmd.Stderr = "agentvm", os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	done := make(chan error)
	go func() {
		// The thread ends with the goroutine, since it is never unlocked.
		runtime.LockOSThread()
		if err := enterNode(); err != nil {
			done <- fmt.Errorf("enter the node, which needs a privileged pod with hostPID: %v", err)
			return
		}
		done <- cmd.Run()
	}()
	if err := <-done; ctx.Err() == nil {
		return err
	}
	return nil
}

func enterNode() error {
	const nodes = "/proc/1/ns/mnt"
	theirs, err := os.Readlink(nodes)
	if ours, _ := os.Readlink("/proc/self/ns/mnt"); err == nil && ours == theirs {
		return errors.New("the first process is in this one's mount namespace")
	}
	fd, err := unix.Open(nodes, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd) //nolint:errcheck // It is only a namespace.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(fd, unix.CLONE_NEWNS)
}
