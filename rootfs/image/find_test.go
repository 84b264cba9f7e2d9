package image

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
)

func (h host) wantLayers(root Root, own, image []string) {
	h.Helper()
	if root.Upper != own[0] || !slices.Equal(root.own, own) || !slices.Equal(root.imageDirs(), image) {
		h.Errorf("the layers are %q over %q, not %q over %q", root.own, root.imageDirs(), own, image)
	}
}

func TestFindDockersOverlay2(t *testing.T) {
	h := newHost(t)
	home := h.fill("overlay2", "c/diff/", "c/work/", "c/merged/", "c-init/diff/", "i/diff/", "l/INIT->../c-init/diff", "l/IMAGE->../i/diff")
	for _, prefix := range []string{home + "/", ""} {
		t.Chdir(home)
		mountpoint := h.overlay(home+"/c/merged", strings.ReplaceAll("index=off,lowerdir=@l/INIT:@l/IMAGE,upperdir=@c/diff,workdir=@c/work", "@", prefix))
		t.Chdir("/")
		root, err := Find(mountpoint, nil, "id")
		h.must(err)
		h.wantLayers(root, []string{home + "/c/diff", home + "/c-init/diff"}, []string{home + "/i/diff"})
	}
}

func TestFindTellsTheInitLayerByContentOnlyUnderDocker(t *testing.T) {
	h := newHost(t)
	base, initLayer, committed := h.layer("a=1"), h.layer(".dockerenv=", "etc/hosts="), h.layer(".dockerenv=", "app=1")
	for _, c := range []struct {
		mountpoint, top string
		own             bool
	}{{"overlayfs/id", initLayer, true}, {"id/rootfs", initLayer, false}, {"old/id", committed, false}} {
		upper := h.layer()
		root, err := Find(h.overlay(h.fill(c.mountpoint), "workdir="+h.newDir(), "upperdir="+upper, "lowerdir="+c.top+":"+base), nil, "id")
		h.must(err)
		if c.own {
			h.wantLayers(root, []string{upper, c.top}, []string{base})
		} else {
			h.wantLayers(root, []string{upper}, []string{c.top, base})
		}
	}
}

func TestAnImageWithoutLayers(t *testing.T) {
	h := newHost(t)
	mountpoint := h.overlay(h.fill("id"), "workdir="+h.newDir(), "upperdir="+h.layer("copied=1"), "lowerdir="+h.layer(".dockerenv="))
	root, err := Find(mountpoint, nil, "id")
	h.must(err)
	h.sameTrees(h.guest(h.disks(root, 2)), mountpoint)
}

func TestFindUndoesEscapes(t *testing.T) {
	h := newHost(t)
	escape := strings.NewReplacer(`\`, `\\`, `:`, `\:`, `,`, `\,`).Replace
	upper, lowers := h.fill(`up per,\1`), []string{h.fill(`a:b, c\054`), h.layer()}
	options := []string{"workdir=" + h.newDir(), "upperdir=" + escape(upper), "lowerdir=" + escape(lowers[0]) + ":" + lowers[1]}
	mountpoint := h.overlay(h.newDir(), options...)
	for _, given := range [][]string{nil, options, {options[1], "lowerdir+=" + lowers[0], "lowerdir+=" + lowers[1]}} {
		root, err := Find(mountpoint, given, "id")
		h.must(err)
		h.wantLayers(root, []string{upper}, lowers)
	}
}

func TestFindRefusesOtherRoots(t *testing.T) {
	h := newHost(t)
	mountpoint, root := h.container(h.layer("dir/"))
	for _, dir := range []string{h.dir, mountpoint + "/dir"} {
		if _, err := Find(dir, []string{"rbind"}, "id"); !errors.Is(err, errNotOverlay) {
			t.Errorf("%s: the error is %v", dir, err)
		}
	}
	upper := "upperdir=" + root.Upper
	for want, options := range map[string][]string{
		"writable":       {"lowerdir=/a:/b"},
		"data-only":      {upper, "lowerdir=/a::/b"},
		"unknown":        {upper, "lowerdir=1:2"},
		"user namespace": {upper, "lowerdir=/a", "uidmap=0:1000:1"},
	} {
		if _, err := Find(mountpoint, options, "id"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: the error is %v", options, err)
		}
	}
	if _, err := Find(h.dir+"/absent", nil, "id"); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the error is %v", err)
	}
}
