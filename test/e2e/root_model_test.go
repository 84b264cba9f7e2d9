//go:build e2e

package e2e

import (
	"flag"
	"fmt"
	"strings"
	"testing"
)

var rootSeed = flag.Int("root-seed", 1, "the first seed of the random changes to a root")

func TestRootGivesTheSameTreeAsRunc(t *testing.T) { compareWithRunc(t, "nerdctl", *rootSeed) }

// Docker 26 stores the root in overlay2, and current Docker in containerd's image store.
func TestRootDockerGivesTheSameTreeAsRunc(t *testing.T) {
	compareWithRunc(needsDocker(t), "docker", *rootSeed+1)
}

func TestLongRootGivesTheSameTreeAsRunc(t *testing.T) {
	takesMinutes(t)
	for i := range scaled(8) {
		seed := *rootSeed + 2 + i
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) { compareWithRunc(t, "nerdctl", seed) })
	}
}

// view is one way of looking at a container's files, at one moment.
type view struct{ name, listing string }

// compareWithRunc makes the same random changes under runc and on each root. It runs runc even in the lab.
func compareWithRunc(t *testing.T, program string, seed int) {
	image := cli{newRig(t, runc), program}.plantedImage()
	var want []view
	if !t.Run("runc", func(t *testing.T) { want = cli{newRig(t, runc), program}.scrambleAndView(image, seed) }) {
		return
	}
	if want == nil { // -test.run has selected only a root.
		want = cli{newRig(t, runc), program}.scrambleAndView(image, seed)
	}
	onRoots(t, writtenBack, func(r *rig) {
		for i, got := range (cli{r, program}).scrambleAndView(image, seed) {
			r.sameLines(fmt.Sprintf("with the seed %d, %s", seed, got.name), got.listing, want[i].listing)
			if r.Failed() && strings.HasPrefix(got.name, "the host's tree") {
				return // The later views would repeat the difference.
			}
		}
	})
}

// scrambleAndView changes /work in batches, each of which ends in another barrier.
func (c cli) scrambleAndView(image string, seed int) (views []view) {
	box := c.idle(image)
	look := func(name, listing string) { views = append(views, view{name, listing}) }
	batches := 0
	nextBatch := func() string {
		batches++
		return fmt.Sprint("scramble /work ", 100*seed+batches, " ", max(scaled(80), 40))
	}
	// The path is looked up in advance, so that nothing gives a late write-back the time to catch up.
	root, probe := box.rootOf(), box.user()
	lookAfter := func(barrier string) {
		look("the host's tree after "+barrier, c.describe(root+"/work"))
		look("the container's tree after "+barrier, box.fileprobe("describe /work"))
	}

	probe.does(nextBatch())
	lookAfter("output")
	box.fileprobe(nextBatch())
	lookAfter("an exec's exit")
	// Small batches make the write-back change what it has just written.
	for i := range 20 {
		probe.does(fmt.Sprint("scramble /work ", 100*seed+50+i, " 3"))
	}
	lookAfter("many small batches")
	if c.runtime == agentvm {
		c.suspend(box.name)
	}
	box.fileprobe(nextBatch())
	lookAfter("a suspend")
	look("the diff of the running container", box.diff())
	look("the export of the running container", c.describe(box.export()+"/work"))
	look("the commit of the running container", c.inImage(box.commitImage(), "/fileprobe", "describe /work"))

	box.restart()
	root = box.rootOf()
	lookAfter("a restart")
	box.fileprobe(nextBatch())
	lookAfter("changes in the second run")
	look("the type of the root", box.sh(typeOf("/")))
	box.stop()
	exported := box.export()
	look("the diff of the stopped container", box.diff())
	look("the export of the stopped container", c.describe(exported+"/work"))
	look("the names in that export", lines(strings.Split(c.must("find", exported, "-printf", `%P %y\n`), "\n")...))
	look("the commit of the stopped container", c.inImage(box.commitImage(), "/fileprobe", "describe /work"))

	c.contains("the diff", "\n"+box.diff(), "\nA /work/", "\nC /work/", "\nD /work/")
	return views
}
