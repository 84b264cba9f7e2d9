//go:build e2e

package e2e

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
)

// These are lists of the kinds of root. The empty name is the default, for which a container has no annotation.
var (
	writtenBack      = []string{"", "block"}
	defaultAndShared = []string{"", "shared"}
	onlyShared       = []string{"shared"}
)

var withSharedRoot = annotate("rootfs", "shared")

// onRoots runs a test under agentvm, once for each kind of root.
func onRoots(t *testing.T, roots []string, test func(r *rig)) {
	for _, root := range roots {
		t.Run(cmp.Or(root, "default"), func(t *testing.T) {
			r := onAgentvm(t)
			r.root = root
			test(r)
		})
	}
}

// likeRuncOn is likeRunc for each kind of root.
func likeRuncOn(t *testing.T, roots []string, test func(r *rig)) {
	if !inLab {
		t.Run("runc", func(t *testing.T) { test(newRig(t, runc)) })
	}
	onRoots(t, roots, test)
}

func (r *rig) rootFlags() []string {
	if r.root == "" {
		return nil
	}
	return []string{annotation("rootfs", r.root)}
}

// typeOf returns a script that prints the type of the filesystem at a mount point. For a share it prints "fuse".
func typeOf(mountPoint string) string {
	return `awk '$2 == "` + mountPoint + `" { split($3, type, ".") } END { print type[1] }' /proc/mounts`
}

func withFileprobe() oci.SpecOpts { return bind(beside("fileprobe"), "/fileprobe", "ro") }

// fileprobe runs the probe's commands in the container, and returns their results.
func (t *task) fileprobe(commands ...string) string {
	t.r.Helper()
	return t.r.succeeded(commands, t.try(append([]string{"/fileprobe"}, commands...)...))
}

// describe lists a tree on the host, as the probe's command of that name does in a container.
func (r *rig) describe(dir string) string {
	r.Helper()
	return r.must(beside("fileprobe"), "describe "+dir)
}

// sameLines compares two listings, and reports only the lines in which they differ.
func (r *rig) sameLines(what, got, want string) {
	r.Helper()
	if got == want {
		return
	}
	onlyIn := func(a, b string) string {
		others := strings.Split(b, "\n")
		own := slices.DeleteFunc(strings.Split(a, "\n"), func(line string) bool { return slices.Contains(others, line) })
		return strings.Join(own[:min(len(own), 15)], "\n")
	}
	r.Errorf("%s has these wrong lines:\n%s\nand lacks these:\n%s", what, onlyIn(got, want), onlyIn(want, got))
}

// cli is nerdctl or Docker's client, which take the same commands.
type cli struct {
	*rig
	program string
}

func (r *rig) nerdctl() cli   { return cli{r, "nerdctl"} }
func (r *rig) dockerCLI() cli { return cli{r, "docker"} }

func (c cli) do(args ...string) string {
	c.Helper()
	return c.must(append([]string{c.program}, args...)...)
}

// cliContainer is a container that a test drives through a cli.
type cliContainer struct {
	cli
	name string
}

func (c cli) container(name string) cliContainer { return cliContainer{c, name} }

func fileprobeFlags() []string {
	return []string{"--network=none", "--volume", beside("fileprobe") + ":/fileprobe:ro"}
}

// run starts a container that has the probe and no network.
func (c cli) run(args ...string) cliContainer {
	c.Helper()
	name, runtime := newID(), c.runtime
	if c.program == "docker" {
		runtime = c.dockerRuntime()
	}
	c.undo(c.program, "rm", "--force", "--volumes", name)
	c.do(slices.Concat([]string{"run", "--detach", "--name", name, "--runtime", runtime}, c.rootFlags(), fileprobeFlags(), args)...)
	return c.container(name)
}

// idle starts a container that waits for execs. The flags end with the image.
func (c cli) idle(flags ...string) cliContainer {
	c.Helper()
	return c.run(append(flags, "sleep", "100000")...)
}

// underRunc returns the same client for the containers that only prepare or inspect an image.
func (c cli) underRunc() cli { return cli{&rig{T: c.T, ctx: c.ctx, runtime: runc}, c.program} }

// plantedImage returns busybox with a tree of files in /work.
func (c cli) plantedImage(commitFlags ...string) string {
	c.Helper()
	maker := c.underRunc().idle(busybox)
	maker.fileprobe("plant /work")
	image := maker.commitImage(commitFlags...)
	c.do("rm", "--force", maker.name)
	return image
}

// inImage runs a command in a new container of an image, under runc.
func (c cli) inImage(image string, command ...string) string {
	c.Helper()
	return c.do(slices.Concat([]string{"run", "--rm"}, fileprobeFlags(), []string{image}, command)...)
}

func (c cliContainer) sh(script string) string {
	c.Helper()
	return c.do("exec", c.name, "sh", "-ec", script)
}

func (c cliContainer) fileprobe(commands ...string) string {
	c.Helper()
	return c.do(append([]string{"exec", c.name, "/fileprobe"}, commands...)...)
}

// user starts a probe that keeps running, so that its answers are the only barriers.
func (c cliContainer) user() *user {
	c.Helper()
	return c.userOf(c.name, c.command(c.program, "exec", "-i", c.name, "/fileprobe"))
}

func (c cliContainer) inspect(format string) string {
	c.Helper()
	return c.do("inspect", "--format", format, c.name)
}

// rootOf returns the host's path to the root of a container that is running.
func (c cliContainer) rootOf() string {
	c.Helper()
	return proc(c.number(c.inspect("{{.State.Pid}}")), "root")
}

func (c cliContainer) stop() {
	c.Helper()
	c.do("stop", "-t", "0", c.name)
}

func (c cliContainer) restart() {
	c.Helper()
	c.stop()
	c.do("start", c.name)
}

func (c cliContainer) copyIn(path, content string) {
	c.Helper()
	c.do("cp", c.write(c.TempDir()+"/in", content), c.name+":"+path)
}

func (c cliContainer) copyOut(path string) string {
	c.Helper()
	out := c.TempDir() + "/out"
	c.do("cp", c.name+":"+path, out)
	return read(out)
}

func (c cliContainer) commitImage(flags ...string) (image string) {
	c.Helper()
	image = "agentvm.test/" + newID() + ":latest"
	c.undo(c.program, "rmi", "--force", image)
	c.do(slices.Concat([]string{"commit"}, flags, []string{c.name, image})...)
	return image
}

func (c cliContainer) diff() string {
	c.Helper()
	return lines(strings.Split(c.do("diff", c.name), "\n")...)
}

// export unpacks the container's export, and returns the directory.
func (c cliContainer) export() (dir string) {
	c.Helper()
	archive, dir := c.TempDir()+"/export.tar", c.TempDir()
	c.do("export", "--output", archive, c.name)
	if c.program == "docker" && c.inspect("{{.Driver}}") == "overlay2" {
		// Docker 26 leaves the root mounted after an export, under any runtime.
		c.undo("umount", c.inspect("{{.GraphDriver.Data.MergedDir}}"))
	}
	c.must("tar", "--extract", "--file", archive, "--directory", dir, "--numeric-owner", "--delay-directory-restore",
		"--xattrs", "--xattrs-include=*")
	return dir
}
