package nodeagent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/ops/doctor"
	"github.com/agentvm/agentvm/internal/ops/install"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/thread"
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

// Doctor implements Host. It runs the installed command, which also fills the boot cache that containers will use.
func (m *Machine) Doctor(ctx context.Context) (failures error) {
	cmd := exec.CommandContext(ctx, m.command, "doctor", "--json", "--config="+m.Options.Config)
	// SIGTERM lets doctor clean up its test VM.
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
	return cmp.Or(failures, err)
}

// RunOnNode runs this program again, in the mount namespace of the node's init process. It calls args with the path at which
// the new process finds this pod's files.
func RunOnNode(ctx context.Context, args func(podRoot string) []string) error {
	// /proc/PID/root is the root of the main thread, which thread.Disposable leaves in the pod's namespace.
	self := fmt.Sprintf("/proc/%d", os.Getpid())
	cmd := exec.CommandContext(ctx, self+"/exe", args(self+"/root")...)
	cmd.Args[0], cmd.Stdout, cmd.Stderr = "agentvm", os.Stdout, os.Stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	err := thread.Disposable(func() error {
		if err := enterNode(); err != nil {
			return fmt.Errorf("enter the node, which needs a privileged pod with hostPID: %v", err)
		}
		return cmd.Run()
	})
	if ctx.Err() == nil {
		return err
	}
	return nil
}

func enterNode() error {
	const nodeNamespace = "/proc/1/ns/mnt"
	theirs, err := os.Readlink(nodeNamespace)
	if ours, _ := os.Readlink("/proc/self/ns/mnt"); err == nil && ours == theirs {
		return errors.New("the first process is in this one's mount namespace")
	}
	fd, err := unix.Open(nodeNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd) //nolint:errcheck // Nothing is written to it.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(fd, unix.CLONE_NEWNS)
}
