package rootfs

import (
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/rootfs/disk"
	"github.com/agentvm/agentvm/rootfs/image"
	"github.com/agentvm/agentvm/test/fixtures"
)

// summary names the root that Plan chooses, or gives its error.
func summary(r Request) string {
	root, err := Plan(r)
	if err != nil {
		return "error: " + err.Error()
	}
	l := root.Layout()
	words := []string{map[string]string{"": "shared", "the native root": "native", "the block root": "block"}[l.Title]}
	for _, flag := range []struct {
		word string
		set  bool
	}{{"optional", l.Optional}, {"written back", l.WritesBack}, {"with slots", l.Slots && l.Disk == ""}} {
		if flag.set {
			words = append(words, flag.word)
		}
	}
	if l.Fallback != nil {
		words = append(words, "because "+l.Fallback.Error())
	}
	return strings.Join(words, ", ")
}

func TestPlanChoosesARootAndFallsBackOnlyWhenNothingIsLost(t *testing.T) {
	if _, err := disk.FindMkfs(); err != nil {
		t.Skip(err)
	}
	type change = func(*Request)
	asks := func(kind string) change { return func(r *Request) { r.Kind, r.KindDefault = kind, false } }
	node := func(kind string) change { return func(r *Request) { r.Kind = kind } }
	beside := func(name string) change {
		return func(r *Request) {
			fixtures.Must(t, os.MkdirAll(image.CacheOf(r.Node).Dir, 0o700))
			fixtures.Write(t, r.Path+"/../"+name, []byte("content"))
		}
	}
	restores := func(saved Saved) change { return func(r *Request) { r.Checkpoint = &saved } }
	hasDisk, hasRecord := beside("upper"+diskSuffix), beside(recordOf(""))
	obstacle := func(r *Request) { r.Obstacle = errors.New("an obstacle") }
	notOverlay := func(r *Request) { r.Mounts[0].Type = "bind" }
	inPod, pause := func(r *Request) { r.InPod = true }, func(r *Request) { r.InPod, r.Pause = true, true }
	const needsOverlay = "a root on a disk needs an image in the overlayfs or EROFS snapshotter, or in Docker's overlay2"

	for name, c := range map[string]struct {
		changes []change
		want    string
	}{
		"the default":                       {nil, "native, optional, written back"},
		"native":                            {[]change{asks(settings.NativeRoot)}, "native, written back"},
		"block":                             {[]change{asks(settings.BlockRoot)}, "block, written back"},
		"shared":                            {[]change{asks(settings.SharedRoot)}, "shared"},
		"a node that shares":                {[]change{node(settings.SharedRoot)}, "shared"},
		"a pod's container":                 {[]change{inPod}, "native, optional"},
		"a layer that nobody reads":         {[]change{func(r *Request) { r.Unread = true }}, "native, optional"},
		"a pause container":                 {[]change{pause}, "shared, with slots"},
		"a pause container and an obstacle": {[]change{pause, obstacle}, "shared"},

		"an obstacle":                  {[]change{obstacle}, "shared, because an obstacle"},
		"another snapshotter":          {[]change{notOverlay}, "shared, because " + needsOverlay},
		"native and that snapshotter":  {[]change{notOverlay, asks(settings.NativeRoot)}, "error: " + needsOverlay},
		"an obstacle and a block node": {[]change{obstacle, node(settings.BlockRoot)}, "error: an obstacle"},
		"an obstacle and a size":       {[]change{obstacle, func(r *Request) { r.DiskSize = 1 << 30 }}, "error: an obstacle"},
		"an obstacle and a template":   {[]change{obstacle, func(r *Request) { r.Clone = true }}, "error: an obstacle"},
		"an obstacle and a disk":       {[]change{obstacle, hasDisk}, "error: an obstacle"},

		"a disk that was written back":       {[]change{hasDisk, hasRecord}, "native, optional, written back"},
		"a disk that was never written back": {[]change{hasDisk}, "block, written back"},
		"a disk and a node that now shares":  {[]change{hasDisk, node(settings.SharedRoot)}, "block, written back"},
		"a layer from a template":            {[]change{hasDisk, hasRecord, beside("upper" + diskSuffix + ".layer-0")}, "block, written back"},
		"a checkpoint of a shared root":      {[]change{restores(Saved{})}, "shared"},
		"a checkpoint and a node that shares": {
			[]change{restores(Saved{Image: "sha256:1", Native: true}), node(settings.SharedRoot)}, "native, written back",
		},
	} {
		dir := t.TempDir()
		r := Request{Node: settings.Default(), ID: "box", Path: dir + "/root", Kind: settings.NativeRoot, KindDefault: true,
			Mounts: []Mount{
				{Type: "overlay", Options: []string{"lowerdir=" + dir + "/image", "upperdir=" + dir + "/upper", "workdir=" + dir + "/work"}},
			}}
		r.Node.StateDir = dir + "/state"
		for _, sub := range []string{"root", "image", "upper", "work"} {
			fixtures.Must(t, os.Mkdir(dir+"/"+sub, 0o755))
		}
		for _, change := range c.changes {
			change(&r)
		}
		fixtures.Equal(t, name, summary(r), c.want)
	}
}
