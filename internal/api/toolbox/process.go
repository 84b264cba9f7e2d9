package toolbox

import (
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// Program is the name of the toolbox's file in a release's lib/agentvm.
const Program = "agentvm-toolbox"

// The names inside a guest are a stored format, because saved templates and disks contain them. They keep an earlier name of
// the program.
const (
	// MountPath is where the program is mounted for a boot. /dev is a tmpfs, so the mount creates nothing in the image.
	MountPath = "/dev/agentvm-steward"
	// StateDir holds the toolbox's own files.
	StateDir = "/run/agentvm-steward"
	// processName is the name of the toolbox's processes, and of the memfd that they run from.
	processName = "agentvm-steward"
)

// capabilities are Docker's defaults.
var capabilities = []string{
	"CAP_AUDIT_WRITE", "CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_MKNOD",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SETFCAP", "CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID", "CAP_SYS_CHROOT",
}

// Process describes a toolbox process that runs as root with the image's environment. args starts with MountPath or First.
func Process(env []string, args ...string) *specs.Process {
	if !slices.ContainsFunc(env, func(pair string) bool { return strings.HasPrefix(pair, "PATH=") }) {
		env = append(slices.Clone(env), "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
	}
	return &specs.Process{
		Args: args, Env: env, Cwd: "/",
		Capabilities: &specs.LinuxCapabilities{Bounding: capabilities, Permitted: capabilities, Effective: capabilities},
		Rlimits:      []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 65536, Hard: 65536}},
	}
}
