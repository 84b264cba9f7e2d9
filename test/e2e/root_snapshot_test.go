//go:build e2e

package e2e

import (
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
)

func TestRootIsSavedAndClonedWithoutAnAnnotation(t *testing.T) {
	onRoots(t, writtenBack, func(r *rig) { r.nerdctl().cloneAndCommit() })
}

func TestRootDockerIsSavedAndClonedWithoutAnAnnotation(t *testing.T) {
	onAgentvm(needsDocker(t)).dockerCLI().cloneAndCommit()
}

func (c cli) cloneAndCommit() {
	image := c.plantedImage()
	original := c.idle(image)
	original.copyIn("/root/copied", "host\n")
	original.sh("echo memory >/dev/shm/note; echo template >/root/note; rm /bin/vi")
	saved := original.fileprobe("scramble /work 1 40", "describe /work")
	template := c.saveTemplate(original.name)
	original.sh("echo original >/root/note")

	c.root = ""
	clone := c.idle(annotation("template", template), image)
	c.equal("how the clone started", c.sandbox(clone.name).Boot, "clone")
	// The clone has changed nothing yet, and its layer on the host was empty.
	c.sameLines("the clone's tree", clone.fileprobe("describe /work"), saved)
	c.sameLines("the clone's tree on the host", c.describe(clone.rootOf()+"/work"), saved)
	c.equal("the copy of the template's file", clone.copyOut("/root/note"), "template\n")

	clone.copyIn("/root/note", "over\n")
	const notes = "cat /root/note /root/copied; test ! -L /bin/vi"
	c.equal("the clone's files", clone.sh("cat /dev/shm/note; echo clone >>/root/note; "+notes), "memory\nover\nclone\nhost")
	changed := clone.fileprobe("scramble /work 2 40", "describe /work")
	c.sameLines("the clone's changed tree on the host", c.describe(clone.rootOf()+"/work"), changed)
	c.contains("the clone's diff", clone.diff(), "A /root/note", "A /root/copied", "D /bin/vi")
	c.equal("the files in the clone's commit", c.inImage(clone.commitImage(), "sh", "-ec", notes), "over\nclone\nhost")
	c.equal("the original's file", original.copyOut("/root/note"), "original\n")
	c.sameLines("the original's tree on the host", c.describe(original.rootOf()+"/work"), saved)

	c.do("rm", "--force", original.name)
	c.must("agentvm", "template", "rm", template)
	clone.restart()
	c.sameLines("the clone's tree after a restart", clone.fileprobe("describe /work"), changed)
}

func TestRootAgreesWithTheHostAfterARestore(t *testing.T) {
	onRoots(t, writtenBack, func(r *rig) {
		c := r.nerdctl()
		box := c.idle(c.plantedImage())
		box.sh("echo memory >/dev/shm/note; echo before >/root/note; rm /bin/vi; /fileprobe 'scramble /work 1 40'")
		c.do("checkpoint", "create", box.name, box.name+"-first")
		// The host's layer now gets changes that the checkpoint lacks.
		box.fileprobe("scramble /work 2 40")
		box.stop()
		c.do("start", "--checkpoint", box.name+"-first", box.name)
		r.equal("how it started", r.sandbox(box.name).Boot, "restored")
		inGuest := box.fileprobe("describe /work")
		r.sameLines("the host's tree after the restore", r.describe(box.rootOf()+"/work"), inGuest)

		box.copyIn("/root/copied", "host\n")
		const notes = "cat /root/note /root/copied; test ! -L /bin/vi"
		r.equal("the files", box.sh("cat /dev/shm/note; echo after >>/root/note; "+notes), "memory\nbefore\nafter\nhost")
		inGuest = box.fileprobe("scramble /work 3 40", "describe /work")
		r.sameLines("the host's tree after more changes", r.describe(box.rootOf()+"/work"), inGuest)
		r.equal("the files in a commit", c.inImage(box.commitImage(), "sh", "-ec", notes), "before\nafter\nhost")
		box.restart()
		r.sameLines("the tree after a restart", box.fileprobe("describe /work"), inGuest)
	})
}

// The node's setting stands for a release whose default was a shared root. The container has no annotation.
func TestRootThatWasSharedRestartsAndRestores(t *testing.T) {
	r := onAgentvm(t)
	// containerd's client cannot checkpoint a container that has a settings file of its own.
	const settings = "/etc/agentvm/config.toml"
	defaults, checkpoint := read(settings), r.TempDir()
	r.Cleanup(func() { r.write(settings, defaults) })
	r.write(settings, defaults+`rootfs = "shared"`+"\n")
	container := r.container(r.nerdctl().plantedImage(), withFileprobe())
	c := r.started(container, cio.NullIO)
	r.equal("the type of the first root", c.sh("echo memory >/dev/shm/note; "+typeOf("/")), "fuse")
	tree := c.fileprobe("scramble /work 1 40", "describe /work")
	_, err := c.Checkpoint(r.ctx, containerd.WithCheckpointImagePath(checkpoint))
	r.check(err)
	c.end()

	r.write(settings, defaults)
	c.Task, err = container.NewTask(r.ctx, cio.NullIO, containerd.WithRestoreImagePath(checkpoint))
	r.check(err)
	r.check(c.Start(r.ctx))
	r.equal("the restored memory and root", c.sh("cat /dev/shm/note; "+typeOf("/")), "memory\nfuse")
	r.sameLines("the restored tree", c.fileprobe("describe /work"), tree)
	tree = c.fileprobe("scramble /work 2 40", "describe /work")
	c.end()

	c = r.started(container, cio.NullIO)
	r.sameLines("the tree after a restart", c.fileprobe("describe /work"), tree)
	tree = c.fileprobe("scramble /work 3 40", "describe /work")
	r.sameLines("the host's tree after more changes", r.describe(c.rootOf()+"/work"), tree)
}
