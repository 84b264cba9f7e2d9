// Package settings reads what operators and container authors choose: the node's file, and annotations.
package settings

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"time"
)

// DefaultPath is the node's settings file, which need not exist.
const DefaultPath = "/etc/agentvm/config.toml"

// MaxVCPUs is the most that any VM has, which is Firecracker's limit.
const MaxVCPUs = 32

// The values of Node.VMM.
const (
	Firecracker = "firecracker"
	QEMU        = "qemu"
)

// Node is the node's settings. docs/settings.md describes each.
type Node struct {
	VMM            string `toml:"vmm"`
	AllowEmulation bool   `toml:"allow_emulation"`
	DeadlineFactor int    `toml:"deadline_factor"`

	Templates         bool `toml:"templates"`
	TemplateCacheSize Size `toml:"template_cache_size"`
	DefaultVCPUs      int  `toml:"default_vcpus"`
	DefaultMemory     Size `toml:"default_memory"`

	Rootfs         string   `toml:"rootfs"`
	MaxDiskSize    Size     `toml:"max_disk_size"`
	ImageCacheSize Size     `toml:"image_cache_size"`
	DiskBandwidth  Size     `toml:"disk_bandwidth"`
	DiskIOPS       int64    `toml:"disk_iops"`
	MaxLifetime    Duration `toml:"max_lifetime"`

	Ceiling           string            `toml:"ceiling"`
	NamespaceCeilings map[string]string `toml:"namespace_ceilings"`
	OpenNamespaces    []string          `toml:"open_namespaces"`
	ClusterCIDRs      []netip.Prefix    `toml:"cluster_cidrs"`
	ClusterDNS        []netip.Addr      `toml:"cluster_dns"`
	AuditSize         Size              `toml:"audit_size"`

	PolicyDir   string `toml:"policy_dir"`
	SecretDir   string `toml:"secret_dir"`
	StateDir    string `toml:"state_dir"`
	RunDir      string `toml:"run_dir"`
	Kernel      string `toml:"kernel"`
	Initramfs   string `toml:"initramfs"`
	Firecracker string `toml:"firecracker"`
	Jailer      string `toml:"jailer"`
	QEMU        string `toml:"qemu"`
}

// Default is the settings of a node without a file.
func Default() Node {
	qemu := "qemu-system-x86_64"
	if runtime.GOARCH == "arm64" {
		qemu = "qemu-system-aarch64"
	}
	return Node{
		VMM:               Firecracker,
		DeadlineFactor:    1,
		Templates:         true,
		TemplateCacheSize: 4 << 30,
		DefaultVCPUs:      2,
		DefaultMemory:     2 << 30,
		Rootfs:            NativeRoot,
		MaxDiskSize:       100 << 30,
		ImageCacheSize:    20 << 30,
		AuditSize:         1 << 30,
		PolicyDir:         "/etc/agentvm/policies",
		SecretDir:         "/etc/agentvm/secrets",
		StateDir:          "/var/lib/agentvm",
		RunDir:            "/run/agentvm",
		Kernel:            LibFile("vmlinux"),
		Initramfs:         LibFile("initramfs.cpio"),
		Firecracker:       "firecracker",
		Jailer:            "jailer",
		QEMU:              qemu,
	}
}

// LibFile returns the path of a file in the release's lib/agentvm directory.
func LibFile(name string) string { return filepath.Join(binDir(), "../lib/agentvm", name) }

// binDir is the release's bin directory. Our own programs run from there. Any other program, such as one that imports
// pkg/agentvm, uses the release of the agentvm command.
var binDir = sync.OnceValue(func() string {
	self, _ := os.Executable() // Without it, the search applies.
	if name := filepath.Base(self); name == "agentvm" || strings.HasPrefix(name, "containerd-shim-") {
		return filepath.Dir(self)
	}
	onPath, _ := exec.LookPath("agentvm") // The default prefixes follow.
	for _, command := range []string{onPath, "/usr/local/bin/agentvm", "/usr/bin/agentvm"} {
		if target, err := filepath.EvalSymlinks(command); err == nil && filepath.IsAbs(target) {
			return filepath.Dir(target)
		}
	}
	return "/usr/local/bin"
})

// Load reads the file at path, or at DefaultPath if path is empty.
func Load(path string) (Node, error) {
	content, err := os.ReadFile(cmp.Or(path, DefaultPath))
	if path == "" && errors.Is(err, fs.ErrNotExist) {
		return Default(), nil
	}
	if err != nil {
		return Node{}, fmt.Errorf("read the settings: %w", err)
	}
	return Parse(cmp.Or(path, DefaultPath), content)
}

// Parse reads settings from TOML. Errors call it name.
func Parse(name string, content []byte) (Node, error) {
	n := Default()
	if err := DecodeTOML(name, content, &n, func() error { return n.validate() }); err != nil {
		return Node{}, err
	}
	return n, nil
}

func (n Node) validate() error {
	switch {
	case n.VMM != Firecracker && n.VMM != QEMU:
		return fmt.Errorf("vmm is %q, but must be %q or %q", n.VMM, Firecracker, QEMU)
	case n.DeadlineFactor < 1 || n.DeadlineFactor > 1000:
		return fmt.Errorf("deadline_factor is %d, but must be from 1 to 1000", n.DeadlineFactor)
	case n.DefaultVCPUs < 1 || n.DefaultVCPUs > MaxVCPUs:
		return fmt.Errorf("default_vcpus is %d, but must be from 1 to %d", n.DefaultVCPUs, MaxVCPUs)
	case n.DefaultMemory < 256<<20 || n.DefaultMemory > 1<<40:
		return fmt.Errorf("default_memory is %s, but must be at least 256Mi and at most 1Ti", n.DefaultMemory)
	case n.AuditSize < 1<<20:
		return fmt.Errorf("audit_size is %s, but must be at least 1Mi", n.AuditSize)
	case checkRootfs(n.Rootfs) != nil:
		return fmt.Errorf("rootfs is %q, but %w", n.Rootfs, checkRootfs(n.Rootfs))
	case n.MaxDiskSize < SmallestDisk || n.MaxDiskSize > LargestDisk:
		return fmt.Errorf("max_disk_size is %s, but must be at least %s and at most %s", n.MaxDiskSize, SmallestDisk, LargestDisk)
	case n.ImageCacheSize <= 0:
		return errors.New("image_cache_size must be above zero")
	case n.DiskBandwidth < 0 || n.DiskIOPS < 0:
		return errors.New("disk_bandwidth and disk_iops cannot be below zero")
	case n.MaxLifetime != 0 && n.MaxLifetime < Duration(time.Second):
		return errors.New(`max_lifetime needs a unit, as in "8h"`)
	case n.TemplateCacheSize <= 0:
		return errors.New("template_cache_size must be above zero; `templates = false` turns templates off")
	}
	// The shim's working directory differs for each container.
	for _, s := range [][2]string{
		{"policy_dir", n.PolicyDir}, {"secret_dir", n.SecretDir},
		{"state_dir", n.StateDir}, {"run_dir", n.RunDir}, {"kernel", n.Kernel}, {"initramfs", n.Initramfs},
	} {
		if !filepath.IsAbs(s[1]) {
			return fmt.Errorf("%s is %q, but must be an absolute path", s[0], s[1])
		}
	}
	return nil
}

// Deadline scales a time limit that suits hardware to this node.
func (n Node) Deadline(d time.Duration) time.Duration {
	return d * time.Duration(n.DeadlineFactor)
}
