package driver

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// KVMDevice is the kernel's virtualization device.
const KVMDevice = "/dev/kvm"

// CheckKVM returns an error if this machine cannot run a guest with hardware virtualization.
func CheckKVM() error {
	// Some hosts offer a KVM that interprets the guest's kernel. It creates VMs and then cannot run them.
	flags := strings.Fields(CPU()["flags"])
	if runtime.GOARCH == "amd64" && !slices.Contains(flags, "vmx") && !slices.Contains(flags, "svm") {
		return errors.New("the CPU has no vmx or svm flag, so KVM cannot run a guest")
	}
	f, err := os.OpenFile(KVMDevice, os.O_RDWR, 0)
	if err != nil {
		return fmt.Errorf("KVM is not available: %w", err)
	}
	defer f.Close() //nolint:errcheck // Nothing was written.
	const getAPIVersion, stableAPI = 0xae00, 12
	if version, err := unix.IoctlRetInt(int(f.Fd()), getAPIVersion); err != nil || version != stableAPI {
		return fmt.Errorf("%s does not answer as KVM", KVMDevice)
	}
	return nil
}

// CPU returns the fields of the first processor in /proc/cpuinfo. The caller must not modify the map.
var CPU = sync.OnceValue(func() map[string]string {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return nil
	}
	defer f.Close() //nolint:errcheck // It is only read.
	fields := map[string]string{}
	for lines := bufio.NewScanner(f); lines.Scan() && lines.Text() != ""; {
		key, value, _ := strings.Cut(lines.Text(), ":")
		fields[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return fields
})
