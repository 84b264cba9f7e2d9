package vm

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/problem"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/vm/driver/firecracker"
	"github.com/agentvm/agentvm/internal/vm/driver/qemu"
)

// NewDriver returns the driver that the settings ask for, or a *Problem. It never falls back to another.
func NewDriver(node settings.Node) (driver.Driver, error) {
	if err := CheckGuestFile("kernel", node.Kernel); err != nil {
		return nil, err
	}
	if err := CheckGuestFile("initramfs", node.Initramfs); err != nil {
		return nil, err
	}
	emulate, err := CheckKVM(node)
	if err != nil {
		return nil, err
	}
	programs, err := FindVMM(node)
	if err != nil {
		return nil, err
	}
	guest := driver.Guest{Kernel: node.Kernel, Initramfs: node.Initramfs}
	if node.VMM == settings.QEMU {
		return qemu.Driver{Binary: programs[0], Guest: guest, Emulate: emulate}, nil
	}
	return firecracker.Driver{Firecracker: programs[0], Jailer: programs[1], Guest: guest}, nil
}

// CheckGuestFile checks the file that a setting names.
func CheckGuestFile(setting, path string) error {
	info, err := os.Stat(path)
	if err == nil && info.Mode().IsRegular() && info.Size() > 0 {
		return nil
	}
	fault := "is missing"
	if err == nil {
		fault = "is empty or not a file"
	} else if !errors.Is(err, os.ErrNotExist) {
		fault = fmt.Sprintf("cannot be read (%v)", errors.Unwrap(err))
	}
	return &problem.Problem{
		Cause: fmt.Sprintf("the guest %s %s %s", setting, path, fault),
		Fix:   fmt.Sprintf("install agentvm again, build it with `make build`, or correct the `%s` setting", setting),
	}
}

// CheckKVM reports whether guests must be emulated, which is a *Problem unless the settings allow it.
func CheckKVM(node settings.Node) (emulate bool, err error) {
	if err = driver.CheckKVM(); err == nil {
		return false, nil
	}
	if node.VMM == settings.QEMU && node.AllowEmulation {
		return true, nil
	}
	return false, &problem.Problem{
		Cause: err.Error(),
		Fix: "turn on hardware or nested virtualization and load KVM, or, for trials only, set vmm = \"qemu\" and " +
			"allow_emulation = true, which is no security boundary",
	}
}

// FindVMM returns the path of the VMM, followed by that of its jailer if it has one.
func FindVMM(node settings.Node) (paths []string, err error) {
	wanted := [][2]string{{"firecracker", node.Firecracker}, {"jailer", node.Jailer}}
	if node.VMM == settings.QEMU {
		wanted = [][2]string{{"qemu", node.QEMU}}
	}
	for _, w := range wanted {
		setting, program := w[0], w[1]
		// The release's own Firecracker comes before any on PATH, which may be of another version.
		if _, err := os.Stat(settings.LibFile(setting)); err == nil && program == setting {
			program = settings.LibFile(setting)
		}
		path, err := exec.LookPath(program)
		if err == nil {
			// The jailer names the jail after the file that a link leads to.
			path, err = filepath.EvalSymlinks(path)
		}
		if err != nil {
			return nil, &problem.Problem{
				Cause: fmt.Sprintf("the program %s was not found", program),
				Fix:   fmt.Sprintf("install it on containerd's PATH, or give its path in the `%s` setting", setting),
			}
		}
		paths = append(paths, path)
	}
	return paths, nil
}
