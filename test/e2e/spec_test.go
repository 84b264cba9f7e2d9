//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestSpecTakesEffect(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(
			oci.WithHostname("box"), oci.WithEnv([]string{"GREETING=hello there"}), oci.WithProcessCwd("/made/up"),
			oci.WithUIDGID(1000, 2000), oci.WithCapabilities([]string{"CAP_NET_BIND_SERVICE"}), oci.WithNoNewPrivileges,
			oci.WithMaskedPaths([]string{"/proc/version", "/sys/kernel"}), oci.WithReadonlyPaths([]string{"/tmp"}),
			oci.WithMounts([]specs.Mount{{Type: "tmpfs", Source: "tmpfs", Destination: "/scratch", Options: []string{"size=1m", "mode=1777", "noexec"}}}),
			edit(func(s *specs.Spec) {
				s.Process.User.AdditionalGids, s.Process.User.Umask = []uint32{3000}, new(uint32(0o027))
				s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 100, Hard: 200}}
				s.Process.OOMScoreAdj = new(300)
				s.Linux.Sysctl = map[string]string{"net.ipv4.ip_default_ttl": "42", "kernel.shmmni": "1234"}
				s.Linux.Seccomp = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{
					{Names: []string{"mkdir", "mkdirat"}, Action: specs.ActErrno, ErrnoRet: new(uint(31))},
				}}
			}),
		)
		checks := [][2]string{
			{"hostname", "box"}, {"echo $GREETING", "hello there"}, {"pwd", "/made/up"},
			{"id -u", "1000"}, {"id -G", "2000 3000"}, {"ulimit -Sn", "100"}, {"ulimit -Hn", "200"},
			{"cat /proc/1/oom_score_adj", "300"}, {"cat /proc/1/comm", "sleep"},
			{"awk '/^(Umask|CapBnd|NoNewPrivs|Seccomp):/ {printf $2 \";\"} END {print \"\"}' /proc/1/status", "0027;0000000000000400;1;2;"},
			{"cat /proc/sys/net/ipv4/ip_default_ttl", "42"}, {"cat /proc/sys/kernel/shmmni", "1234"},
			{"wc -c </proc/version", "0"}, {"ls /sys/kernel | wc -l", "0"},
			{"stat -f -c '%T %b' /scratch", "tmpfs 256"},
		}
		var lines []string
		for _, check := range checks {
			lines = append(lines, check[0])
		}
		for i, got := range strings.Split(c.sh(strings.Join(lines, "\n")), "\n") {
			r.equal(checks[i][0], got, checks[i][1])
		}
		c.refuses("mkdir /scratch/dir", "Too many links")
		c.refuses("touch /tmp/file", "Read-only file system")
		c.refuses("touch /file", "Permission denied")
	})
}

func TestDefaultProfileConfinesRoot(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.start(seccomp.WithDefaultProfile())
		c.refuses("unshare -U true", "not permitted")
		c.refuses("mknod /dev/log0 c 1 11; echo x >/dev/log0", "not permitted")
	})
}

func TestReadOnlyRootStillGetsItsMounts(t *testing.T) {
	likeRunc(t, func(r *rig) {
		file := r.write(r.TempDir()+"/file", "bound")
		c := r.start(oci.WithRootFSReadonly(), bind(file, "/new/dir/file"), bind(r.TempDir(), "/new/other"))
		r.equal("the bound file", c.sh("touch /new/other/ok; cat /new/dir/file"), "bound")
		c.refuses("touch /file", "Read-only file system")
	})
}

func TestUserNamespace(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	r.must("chmod", "777", dir)
	got := r.must(r.ctrRun([]string{"--uidmap", "0:100000:65536", "--gidmap", "0:100000:65536", "--mount", "type=bind,options=rbind,dst=/tmp,src=" + dir},
		"sh", "-c", "touch /tmp/made /root/made; id -u")...)
	r.equal("the user inside", got, "0")
	r.equal("the owner on the host", r.must("stat", "-c", "%u", dir+"/made"), "100000")
}

func TestPrivilegedGetsAllOfTheGuestAndNothingOfTheHost(t *testing.T) {
	r := onAgentvm(t)
	got := r.must(r.nerdctlRun("--privileged", "--network", "none", busybox, "sh", "-ec", "mount -t tmpfs none /root; ip link add x0 type veth; ls /dev")...)
	r.contains("the devices", got, "fuse", "kmsg")
	for _, device := range []string{"vda", "kvm", "vsock"} {
		if strings.Contains(got, device) {
			r.Errorf("the container has the host's %s", device)
		}
	}
}

func TestWhatAVMCannotGiveIsRefusedWithTheReason(t *testing.T) {
	r := onAgentvm(t)
	socket := r.TempDir() + "/s"
	listener, err := net.Listen("unix", socket)
	r.check(err)
	defer func() { _ = listener.Close() }()
	other := r.start()
	for message, option := range map[string]oci.SpecOpts{
		"host network":                   oci.WithHostNamespace(specs.NetworkNamespace),
		"host PID":                       oci.WithHostNamespace(specs.PIDNamespace),
		"host IPC":                       oci.WithHostNamespace(specs.IPCNamespace),
		"host device /dev/ptmx":          oci.WithLinuxDevice("/dev/ptmx", "rw"),
		"host socket " + socket:          bind(socket, "/s"),
		"/no/such/dir at /d":             bind("/no/such/dir", "/d"),
		"cannot join the network":        oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.NetworkNamespace, Path: proc(int(other.Pid()), "ns/net")}),
		"already has processes":          oci.WithCgroup("/default/" + other.ID()),
		"/default already has processes": oci.WithCgroup("/default"),
		`nearest is "io.agentvm.rootfs"`: oci.WithAnnotations(map[string]string{"io.agentvm.rotfs": "shared"}),
		`io.agentvm.rootfs="shard"`:      oci.WithAnnotations(map[string]string{"io.agentvm.rootfs": "shard"}),
	} {
		_, err := r.container(busybox, option).NewTask(r.ctx, cio.NullIO)
		r.contains("the error", fmt.Sprint(err), message)
	}
	r.equal("the other container", other.sh("echo fine"), "fine")
}
