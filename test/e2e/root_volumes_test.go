//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestRootAnonymousVolumeIsADiskThatIsWrittenBack(t *testing.T) {
	likeRunc(t, func(r *rig) {
		c := r.nerdctl()
		c.useAnonymousVolume("--volume", "/work", c.plantedImage())
	})
}

func TestRootDockerVolumeOfTheImageIsADiskThatIsWrittenBack(t *testing.T) {
	likeRunc(needsDocker(t), func(r *rig) {
		c := r.dockerCLI()
		c.useAnonymousVolume(c.plantedImage("--change", "VOLUME /work"))
	})
}

var (
	setIDFile  = regexp.MustCompile(` mode=(1|10|14)[2-7][0-7]{3} `)
	capability = regexp.MustCompile(` security\.capability=\w+`)
)

// withoutPrivileges drops from a listing the set-ID bits and the capabilities of all but directories.
func withoutPrivileges(listing string) string {
	return setIDFile.ReplaceAllStringFunc(capability.ReplaceAllString(listing, ""), func(mode string) string {
		special := len(mode) - len("0000 ")
		return mode[:special] + string(mode[special]&^6) + mode[special+1:]
	})
}

// sameAsVolume compares the host's copy of a volume with the container's. As in a bind mount, a guest cannot make a privileged file
// on the host. Those that the client put there at the start may remain.
func (r *rig) sameAsVolume(what, dir, inContainer, atStart string) {
	r.Helper()
	onHost := r.describe(dir)
	if r.runtime == agentvm {
		for line := range strings.SplitSeq(onHost, "\n") {
			_, attributes, _ := strings.Cut(line, " mode=")
			if _, content, _ := strings.Cut(attributes, " size="); line != withoutPrivileges(line) && !strings.Contains(atStart, content) {
				r.Errorf("%s has a new privileged file: %s", what, line)
			}
		}
		onHost, inContainer = withoutPrivileges(onHost), withoutPrivileges(inContainer)
	}
	r.sameLines(what, onHost, inContainer)
}

// useAnonymousVolume takes the flags and the image of a container with an anonymous volume at /work.
func (c cli) useAnonymousVolume(args ...string) {
	named := newID()
	c.do("volume", "create", named)
	c.undo(c.program, "volume", "rm", named)
	box := c.idle(append([]string{"-v", "/empty", "-v", named + ":/named", "-v", c.TempDir() + ":/bound"}, args...)...)
	source := func(target string) string {
		return box.inspect(`{{range .Mounts}}{{if eq .Destination "` + target + `"}}{{.Source}}{{end}}{{end}}`)
	}
	work, empty := source("/work"), source("/empty")
	if c.runtime == agentvm {
		types := box.sh(strings.Join([]string{typeOf("/work"), typeOf("/empty"), typeOf("/named"), typeOf("/bound")}, "; "))
		c.equal("the types of two anonymous volumes, a named volume and a bind", types, "ext4\next4\nfuse\nfuse")
	}
	c.equal("what the volumes start with", box.sh("ls -A /empty; cd /work/a/a/a; echo *"), "d e f")
	planted := c.describe(work)
	c.sameLines("the volume at the start", box.fileprobe("describe /work"), planted)

	probe := box.user()
	probe.does("scramble /work 1 60")
	c.sameAsVolume("the host's directory after output", work, box.fileprobe("describe /work"), planted)
	box.sh("echo guest | tee /empty/out >/empty/over")
	c.equal("the copy out", box.copyOut("/empty/out"), "guest\n")
	box.copyIn("/empty/over", "running\n")
	c.equal("the copy in", box.sh("cat /empty/over"), "running")
	if diff := box.diff(); strings.Contains(diff, "/empty/") || strings.Contains(diff, "/work/") {
		c.Errorf("the diff has a volume's files:\n%s", diff)
	}

	tree := box.fileprobe("scramble /work 2 60", "describe /work")
	probe.does("open f /empty/open rw; write f 0 unclosed")
	box.stop()
	c.sameAsVolume("the host's directory after a stop", work, tree, planted)
	c.equal("a file that was open at the stop", read(empty+"/open"), "unclosed")

	c.write(empty+"/over", "stopped\n")
	c.check(os.Remove(empty + "/out"))
	c.do("start", box.name)
	c.sameLines("the volume after a start", box.fileprobe("describe /work"), tree)
	c.equal("the host's changes to a stopped container's volume", box.sh("cd /empty; cat over; echo *"), "stopped\nopen over")
	c.do("rm", "--force", "--volumes", box.name)
	c.equal("whether a volume is left", exists(filepath.Dir(work)) || exists(filepath.Dir(empty)), false)
}

func TestRootCRIEmptyDirIsADiskThatThePodShares(t *testing.T) {
	needsCRI(t)
	likeRunc(t, func(r *rig) {
		dir := r.emptyDir()
		mounts := func(readOnly bool) object {
			return object{"mounts": []object{
				mountOf(dir, "/shared", readOnly), mountOf(r.TempDir(), "/node", false), mountOf(beside("fileprobe"), "/fileprobe", true),
			}}
		}
		p := r.runPod(nil)
		first := p.run(`[ -z "$(ls -A /shared)" ]; echo first >/shared/log; mkfifo /shared/pipe`, dir)
		r.equal("the first container's status", first.exitCode(), 0)
		r.equal("its file on the host", read(dir+"/log"), "first\n")
		r.must("crictl", "rm", first.id)

		writer, reader := p.idle(mounts(false)), p.idle(mounts(true))
		if r.runtime == agentvm {
			r.equal("the types of the root, the emptyDir and a hostPath",
				writer.sh(typeOf("/")+"; "+typeOf("/shared")+"; "+typeOf("/node")), "overlay\next4\nfuse")
		}
		tree := writer.sh(`echo second >>/shared/log; echo own >/only-in-the-pod; (echo piped >/shared/pipe) >/dev/null 2>&1 &
			/fileprobe 'plant /shared/work' 'scramble /shared/work 1 60' 'describe /shared/work'`)
		r.equal("what the other container sees",
			reader.sh("stat -c %a /shared; cat /shared/log /shared/pipe"), "777\nfirst\nsecond\npiped")
		r.sameLines("the other container's tree", reader.sh("/fileprobe 'describe /shared/work'"), tree)
		reader.refuses("touch /shared/new", "Read-only file system")
		r.equal("whether the host's layer has a file of the pod's root",
			len(glob("/var/lib/containerd/*/snapshots/*/fs/only-in-the-pod")) > 0, r.runtime == runc)

		r.must("crictl", "stopp", p.id)
		r.sameAsVolume("the host's tree after the pod", dir+"/work", tree, "")
		r.equal("the host's directory", r.must("ls", "-A", dir)+"\n"+read(dir+"/log"), "log\npipe\nwork\nfirst\nsecond\n")
	})
}

func TestRootCRICloneGetsItsOwnEmptyDir(t *testing.T) {
	needsCRI(t)
	r := onAgentvm(t)
	pod := r.runPod(nil)
	ofPod := r.emptyDir()
	pod.run("sleep 100000", ofPod).sh("echo on-disk >/file; echo original >/shared/note")
	alone := r.start()
	alone.sh("echo on-disk >/file")
	templates := map[string]string{
		"a pod": r.saveTemplate(pod.id), "a container": r.saveTemplate(alone.ID(), "--namespace", "default"),
	}
	for source, template := range templates {
		dir := r.emptyDir()
		p := r.runPod(object{"annotations": podAnnotations("template", template)})
		got := p.run("false", dir).sh("cat /file; ls -A /shared; echo clone >/shared/note; " + typeOf("/shared"))
		r.equal("the root and the emptyDir in a clone of "+source, got, "on-disk\next4")
		r.must("crictl", "stopp", p.id)
		r.equal("that emptyDir on the host", read(dir+"/note"), "clone\n")
	}
	r.must("crictl", "stopp", pod.id)
	r.equal("the original's emptyDir", read(ofPod+"/note"), "original\n")
}

// emptyDir makes a directory where a kubelet puts an emptyDir, below its directory for a pod.
func (r *rig) emptyDir() string {
	dir := r.TempDir() + "/pods/" + newID() + "/volumes/kubernetes.io~empty-dir/scratch"
	r.check(os.MkdirAll(dir, 0o755))
	r.check(os.Chmod(dir, 0o777))
	return dir
}
