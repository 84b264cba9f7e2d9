//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/test/e2e/world"
)

const containerdConfig = "/etc/containerd/config.toml"

// doctorBooted omits the check's verdict, which is a warning if Firecracker has no seccomp filter.
const doctorBooted = `boot        Linux "`

func inCheckout(path string) string { return filepath.Join(beside("../.."), path) }

// overlay mounts an overlay on a directory, so that a test's changes to it are discarded at the end.
func (r *rig) overlay(dir string) {
	r.Helper()
	scratch := r.TempDir()
	r.must("mkdir", scratch+"/upper", scratch+"/work")
	r.check(unix.Mount("overlay", dir, "overlay", 0, fmt.Sprintf("lowerdir=%s,upperdir=%s/upper,workdir=%[2]s/work,index=off", dir, scratch)))
	r.Cleanup(func() { r.check(unix.Unmount(dir, unix.MNT_DETACH)) })
}

// hideInstalls hides any existing installation, so that a test can install into the usual places.
func (r *rig) hideInstalls() {
	r.Helper()
	for _, dir := range []string{"/usr", "/etc/agentvm", "/etc/containerd", "/etc/docker", "/opt/cni"} {
		r.overlay(dir)
	}
	for _, prefix := range []string{"/usr", "/usr/local"} {
		r.must("rm", "-rf", prefix+"/lib/agentvm", prefix+"/bin/agentvm", prefix+"/bin/containerd-shim-agentvm-v2")
	}
	// If the machine has k3s, this directory contains its configuration templates.
	if _, err := os.Stat("/var/lib/rancher"); err == nil {
		r.check(unix.Mount("tmpfs", "/var/lib/rancher", "tmpfs", 0, ""))
		r.Cleanup(func() { r.check(unix.Unmount("/var/lib/rancher", unix.MNT_DETACH)) })
	}
}

// bareNode is hideInstalls, and also hides the build from containerd and from the test.
func (r *rig) bareNode() {
	r.Helper()
	var varLib unix.Statfs_t
	if r.check(unix.Statfs("/var/lib/dpkg", &varLib)); varLib.Type != unix.OVERLAYFS_SUPER_MAGIC {
		r.Fatal("dpkg's database is the machine's own")
	}
	daemonPath, ownPath := read(envDir+"/path"), os.Getenv("PATH")
	r.Cleanup(func() {
		r.write(envDir+"/path", daemonPath)
		r.check(os.Setenv("PATH", ownPath))
		r.check(exec.Command("restart-containerd").Run())
	})
	r.hideInstalls()
	bare := strings.ReplaceAll(ownPath, inCheckout("build/bin")+":", "") + ":/usr/local/bin"
	r.write(envDir+"/path", bare)
	r.check(os.Setenv("PATH", bare))
	r.must("restart-containerd")
	r.contains("a run before the install", r.try(r.ctrRun(nil, "true")...).stderr, "containerd-shim-agentvm-v2")
}

// dist builds a package of the given kind, and returns its path.
func (r *rig) dist(kind string) string {
	r.Helper()
	return r.must("env", "AGENTVM_NO_BUILD=1", inCheckout("scripts/dist"), "--out", r.TempDir(), kind)
}

// runsFrom runs a container, checks that its shim and its VM came from an install, and returns that release.
func (r *rig) runsFrom(prefix string) (release string) {
	r.Helper()
	name := r.detach("--network", "none", busybox, "sleep", "1000")
	record := r.sandbox(name)
	release = filepath.Join(link(proc(record.ShimPID, "exe")), "../..")
	r.equal("the place of the shim's release", filepath.Dir(release), prefix+"/lib/agentvm/releases")
	r.equal("the first boot", record.Boot, "warm")
	if guest := r.must("nerdctl", "exec", name, "uname", "-rv"); guest == r.must("uname", "-rv") {
		r.Errorf("the container has the host's kernel: %s", guest)
	}
	r.must("nerdctl", "rm", "-f", name)
	return release
}

func (r *rig) isUninstalled(prefix, config string) {
	r.Helper()
	r.equal("containerd's configuration", read(containerdConfig), config)
	for _, pattern := range []string{prefix + "/bin/*agentvm*", prefix + "/lib/agentvm"} {
		if left, _ := filepath.Glob(pattern); len(left) > 0 {
			r.Errorf("%s is left", left)
		}
	}
}

func TestInstallFromTheTarball(t *testing.T) {
	r := onAgentvm(t)
	r.bareNode()
	config, dir := read(containerdConfig), r.TempDir()
	r.must("tar", "-C", dir, "--strip-components=1", "-xf", r.dist("tarball"))
	r.equal("what the tarball has of Firecracker", r.must("find", dir, "-name", "*firecracker*", "-o", "-name", "*jailer*"), "")
	r.contains("a dry run", r.must(dir+"/bin/agentvm", "install", "--dry-run"), "would link /usr/local/bin/containerd-shim-agentvm-v2")
	r.isUninstalled("/usr/local", config)

	r.contains("the install", r.must("sh", "-c", "umask 077; "+dir+"/bin/agentvm install"), doctorBooted)
	r.check(os.RemoveAll(dir))
	r.runsFrom("/usr/local")
	r.contains("a second install", r.must("agentvm", "install", "--no-doctor"), "no file needs a change")
	r.must("agentvm", "uninstall")
	r.isUninstalled("/usr/local", config)
}

func TestInstallUpgradesUnderARunningContainer(t *testing.T) {
	r := onAgentvm(t)
	r.bareNode()
	r.startWorld()
	source := r.TempDir()
	r.must("cp", "-r", inCheckout("build/bin"), inCheckout("build/lib"), source)
	r.must(source+"/bin/agentvm", "install", "--no-doctor")
	old := r.startOnline(busybox, withPolicy(r.policy("allow: ['*.test']")))

	// The old shim has not started its gateway yet, and must not run the new release's gateway.
	r.write(source+"/lib/agentvm/agentvm-gateway", "#!/bin/false\n")
	r.equal("the gateway's PID", findProcess("agentvm-gateway"), 0)
	r.contains("the upgrade", r.must(source+"/bin/agentvm", "install"), "stays while it is in use")
	r.must("restart-containerd")
	old.probes("lookup a.test. A udp "+world.Resolver, world.Good)
	first := filepath.Join(link(proc(findProcess("agentvm-gateway"), "exe")), "../../..")
	if r.runsFrom("/usr/local") == first {
		r.Errorf("a new container still runs from %s", first)
	}
	r.contains("an uninstall", r.try("agentvm", "uninstall").stderr, "sandboxes are running", "nothing was changed")

	old.end()
	r.within(5*time.Second, "the old release is removed", func() bool {
		r.must("agentvm", "install", "--no-doctor")
		return countEntries("/usr/local/lib/agentvm/releases") == 1
	})
}

func TestLongInstallFromTheDeb(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	r.bareNode()
	config, deb := read(containerdConfig), r.dist("deb")
	r.overlay("/var/cache")
	r.overlay("/var/log")
	// apt leaves this directory out of its scripts' PATH.
	r.must("sh", "-ec", `ln -s "$(command -v $1 || command -v $1-system-$(uname -m))" /usr/local/bin/local-vmm
		sed -i "1i $1 = 'local-vmm'" /etc/agentvm/config.toml`, "-", vmm)
	r.undo("dpkg", "--purge", "agentvm")
	r.contains("the install", r.must("apt", "install", "--yes", deb), doctorBooted)
	r.runsFrom("/usr")

	name := r.detach("--network", "none", busybox, "sleep", "1000")
	r.must("dpkg", "--install", deb)
	r.contains("a removal", r.try("dpkg", "--remove", "agentvm").stderr, "sandboxes are running")
	r.must("nerdctl", "exec", name, "true")
	r.must("nerdctl", "rm", "-f", name)
	r.within(5*time.Second, "the shim ends", func() bool { return findProcess("serve") == 0 })

	secret := r.write("/etc/agentvm/secrets/kept", "mine")
	r.must("dpkg", "--purge", "agentvm")
	r.isUninstalled("/usr", config)
	r.equal("a secret", read(secret), "mine")
}

// This installs what is committed.
func TestLongInstallFromAClone(t *testing.T) {
	takesMinutes(t)
	if inLab {
		t.Skip("compiling takes too long in the lab")
	}
	r := onAgentvm(t)
	r.bareNode()
	clone := r.TempDir() + "/clone"
	r.Setenv("GIT_CONFIG_GLOBAL", r.write(r.TempDir()+"/gitconfig", "[safe]\ndirectory = *\n"))
	r.must("git", "clone", "--quiet", "--depth=1", "file://"+inCheckout(""), clone)
	r.must("make", "-C", clone, "install")
	r.check(os.RemoveAll(clone))
	r.runsFrom("/usr/local")
}

// unset matches the settings whose value is the same as leaving them out. containerd 1.7 prints runc's only while the file names
// no runtime.
var unset = regexp.MustCompile(`=$|\.runc\.(options\.\w+=(false|0)|sandbox_mode=podsandbox)$`)

// dumped returns the effective settings that containerd reads from a file, by their dotted names.
func (r *rig) dumped(path string) map[string]string {
	r.Helper()
	if read(path) == "" {
		path = os.DevNull
	}
	var config map[string]any
	r.check(toml.Unmarshal([]byte(r.must("containerd", "--config", path, "config", "dump")), &config))
	flat := map[string]string{}
	var walk func(prefix string, table map[string]any)
	walk = func(prefix string, table map[string]any) {
		for key, value := range table {
			if inner, ok := value.(map[string]any); ok {
				walk(prefix+key+".", inner)
			} else if key != "imports" && !unset.MatchString(fmt.Sprint(prefix+key, "=", value)) {
				flat[prefix+key] = fmt.Sprint(value)
			}
		}
	}
	walk("", config)
	return flat
}

func TestInstallKeepsContainerdsSettings(t *testing.T) {
	const (
		v2 = "version = 2\n# Ours.\n[plugins.'io.containerd.grpc.v1.cri']\nmax_container_log_line_size = 77\n"
		v3 = "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.options]\nSystemdCgroup = true\n"
	)
	r := onAgentvm(t)
	isOld := strings.Contains(r.must("containerd", "--version"), " 1.7.")
	for name, files := range map[string]map[string]string{
		"empty": {"config.toml": ""}, "absent": {}, "version 1": {"config.toml": "oom_score = 7\n[plugins.cri]\nmax_container_log_line_size = 77"},
		"version 2": {"config.toml": v2}, "version 3": {"config.toml": v3}, "CRLF": {"config.toml": strings.ReplaceAll(v2, "\n", "\r\n")},
		"imports": {"config.toml": "imports = ['conf.d/*.toml']\n" + v2, "conf.d/a.toml": strings.Replace(v2, "77", "88", 1)},
		"default": {"config.toml": r.must("containerd", "config", "default")},
	} {
		if isOld && name == "version 3" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			r, root := &rig{T: t, ctx: r.ctx}, t.TempDir()
			for file, content := range files {
				r.write(root+"/etc/containerd/"+file, content)
			}
			r.write(root+"/usr/bin/containerd", "")
			before := r.dumped(root + containerdConfig)
			r.must("agentvm", "install", "--root", root, "--no-firecracker")
			after, handler := r.dumped(root+containerdConfig), map[string]string{}
			for key, value := range before {
				if after[key] != value {
					r.Errorf("%s was %s, and is %q", key, value, after[key])
				}
			}
			for key, value := range after {
				if _, name, ours := strings.Cut(key, ".runtimes.agentvm."); ours {
					handler[name] = value
				}
			}
			r.contains("the handler", fmt.Sprint(handler), "runtime_type:"+agentvm, "pod_annotations:[io.agentvm.*]",
				"container_annotations:[io.agentvm.*]", "privileged_without_host_devices:true")
			r.must("agentvm", "uninstall", "--root", root)
			for file, content := range files {
				r.equal(file, read(root+"/etc/containerd/"+file), content)
			}
		})
	}
}

func TestInstallRegistersWithRKE2AndFailsWithNoDaemon(t *testing.T) {
	const dir = "/var/lib/rancher/rke2/agent/etc/containerd"
	r := onAgentvm(t)
	root := r.TempDir()
	install := []string{"agentvm", "install", "--root", root, "--no-firecracker"}
	r.fails(install, "found no containerd", "nothing was changed")
	r.write(root+dir+"/config.toml", "version = 3\n")
	r.must(install...)
	r.contains("RKE2's template", read(root+dir+"/config-v3.toml.tmpl"), `{{ template "base" . }}`, agentvm)
}

// Copies of the shell stand in for the kubelet and its containerd, which doctor finds by their names.
func TestDoctorChecksTheHandlerOfTheKubeletsContainerd(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	config := r.write(dir+"/config.toml", "version = 3\n")
	for _, name := range []string{"kubelet", "containerd"} {
		r.must("cp", "/bin/sh", dir+"/"+name)
		cmd := &exec.Cmd{Path: dir + "/" + name, Args: []string{name, "-s", "--", "--config", config}}
		input, err := cmd.StdinPipe()
		r.check(err)
		r.check(cmd.Start())
		r.Cleanup(func() { _, _ = input.Close(), cmd.Wait() })
	}
	results, status := r.doctor()
	r.equal("the status", status, 1)
	r.contains("the check", results["handler"].Status+results["handler"].Detail, "fail", config+", which lacks the runtime")

	r.write(config, "version = 3\n[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.agentvm]\nruntime_type = '"+agentvm+"'\n")
	results, _ = r.doctor("--config", r.settings(`kernel = "/none"`)) // Without a kernel, doctor skips its boot.
	r.equal(fmt.Sprint("the check ", results["handler"]), results["handler"].Status, "ok")
}

func TestInstalledReleaseUsesItsOwnFirecracker(t *testing.T) {
	r := onAgentvm(t)
	root, right, old := r.TempDir(), "/opt/right", r.TempDir()
	for dir, release := range map[string]string{root + right: version.Firecracker, old: "v1.13.1"} {
		r.check(os.Chmod(r.write(dir+"/firecracker", "#!/bin/sh\necho Firecracker "+release), 0o755))
		r.check(os.Chmod(r.write(dir+"/jailer", "#!/bin/sh\necho Jailer "+release), 0o755))
	}
	r.write(root+containerdConfig, "")
	program := inCheckout("build/bin/agentvm")
	r.must("env", "PATH="+right, program, "install", "--root", root)
	config := r.write(root+"/doctor.toml", `kernel = "/none"`)
	for program, want := range map[string]string{
		root + "/usr/local/bin/agentvm": "ok    vmm         Firecracker " + version.Firecracker,
		program:                         "fail  vmm         Firecracker v1.13.1",
	} {
		r.contains(program, r.try("env", "PATH="+old, program, "doctor", "--config", config).stdout, want)
	}
}

func TestInstallReloadsDocker(t *testing.T) {
	const path = "/etc/docker/daemon.json"
	r := onAgentvm(needsDocker(t))
	reload := func() { _ = unix.Kill(r.number(read("/run/docker.pid")), unix.SIGHUP) }
	knows := func() bool {
		return strings.Contains(r.must("docker", "info", "--format", "{{range $name, $_ := .Runtimes}}<{{$name}}>{{end}}"), "<agentvm>")
	}
	r.Cleanup(reload)
	r.hideInstalls()
	var config map[string]any
	r.check(json.Unmarshal([]byte(read(path)), &config))
	config["runtimes"] = map[string]any{}
	own, err := json.MarshalIndent(config, "", "\t")
	r.check(err)
	r.write(path, "\ufeff"+strings.ReplaceAll(string(own), "\n", "\r\n"))
	before := read(path)
	reload()
	r.within(5*time.Second, "Docker forgets the runtime", func() bool { return !knows() })

	r.contains("the install", r.must("agentvm", "install", "--no-doctor"), "reload Docker")
	r.within(5*time.Second, "Docker knows the runtime", knows)
	r.must("docker", "run", "--rm", "--network", "none", "--runtime", "agentvm", busybox, "true")
	r.must("agentvm", "uninstall")
	r.equal(path, read(path), before)
	r.within(5*time.Second, "Docker forgets the runtime again", func() bool { return !knows() })
}
