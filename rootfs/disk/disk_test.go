package disk

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/sys/stored"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func TestFormat(t *testing.T) {
	program, err := FindMkfs()
	must(t, err)
	t.Setenv("PATH", "")
	for size, mostUsed := range map[int64]int64{MinSize + 1: 1 << 20, 10 << 30: 1 << 20, MaxSize: 32 << 20} {
		path, began := t.TempDir()+"/disk", time.Now()
		must(t, Format(t.Context(), path, size))
		info, err := os.Stat(path)
		must(t, err)
		used := info.Sys().(*syscall.Stat_t).Blocks * 512
		t.Logf("%d bytes took %s, and use %d", size, time.Since(began), used)
		if info.Mode() != 0o600 || info.Size() != size&^(blockSize-1) || used > mostUsed {
			t.Errorf("size %d: mode %s, size %d, %d used", size, info.Mode(), info.Size(), used)
		}
		if size == MaxSize {
			continue // Checking it takes seconds.
		}
		if output, err := exec.Command(filepath.Dir(program)+"/e2fsck", "-fn", path).CombinedOutput(); err != nil {
			t.Errorf("size %d: %v: %s", size, err, output)
		}
		if err := Format(t.Context(), path, size); !errors.Is(err, fs.ErrExist) {
			t.Errorf("over an existing disk: %v", err)
		}
	}
}

func TestFailedFormatLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	wantError(t, Format(t.Context(), dir+"/disk", MinSize-1), "from 16Mi to 4Ti")
	wantError(t, Format(t.Context(), dir+"/disk", MaxSize+1), "from 16Mi to 4Ti")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, Format(ctx, dir+"/disk", MinSize), "canceled")
	if left, _ := os.ReadDir(dir); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestFormatWithOldMkfs(t *testing.T) {
	program, err := FindMkfs()
	must(t, err)
	dir := t.TempDir()
	script := "#!/bin/sh\ncase $* in *prezeroed*) echo 'Bad option(s) specified: " + prezeroed + "'; exit 1; esac\nexec " + program + ` "$@"`
	must(t, os.WriteFile(dir+"/mkfs.ext4", []byte(script), 0o700))
	t.Setenv("PATH", dir)
	must(t, Format(t.Context(), dir+"/disk", MinSize))
}

var data = stored.Ref{Namespace: "team", Name: "data"}

func withVolume(t *testing.T) Volumes {
	v := Volumes{t.TempDir() + "/volumes"}
	must(t, v.Create(t.Context(), data, MinSize))
	return v
}

func TestOneWriter(t *testing.T) {
	v := withVolume(t)
	synctest.Test(t, func(t *testing.T) {
		first, err := v.Claim(data, "the container web")
		must(t, err)
		_, err = v.Claim(data, "second")
		wantError(t, err, "in use by the container web")
		wantError(t, v.Remove(data), "in use by the container web")

		vmm, err := os.OpenFile(first.Path, os.O_RDWR, 0)
		must(t, err)
		first.Release()
		first.Release()
		_, err = v.Claim(data, "second")
		wantError(t, err, "has its disk open")

		time.AfterFunc(claimTimeout/2, func() { _ = vmm.Close() })
		second, err := v.Claim(data, "second")
		must(t, err)
		defer second.Release()
		if listed, err := v.List(); err != nil || len(listed) != 1 || listed[0].Holder != "second" {
			t.Errorf("listed %+v, %v", listed, err)
		}
	})
}

func TestMissingVolume(t *testing.T) {
	v := withVolume(t)
	_, err := v.Claim(stored.Ref{Name: "other"}, "")
	wantError(t, err, "no volume other: create it on this node with `agentvm volume create other`")
	_, err = v.Claim(stored.Ref{Namespace: "rival", Name: "data"}, "")
	if wantError(t, err, "another namespace"); strings.Contains(err.Error(), data.Namespace) {
		t.Errorf("it names the namespace: %v", err)
	}
	_, err = v.Claim(stored.Ref{Name: "../team/data"}, "")
	wantError(t, err, "not a valid name")
}

func TestDamagedVolumeCanOnlyBeRemoved(t *testing.T) {
	v := withVolume(t)
	must(t, os.WriteFile(filepath.Join(data.Dir(v.Dir), manifestFile), []byte("{"), 0o600))
	_, err := v.Claim(data, "")
	wantError(t, err, "volume.json is damaged")
	_, err = v.List()
	wantError(t, err, "volume.json is damaged")
	must(t, v.Remove(data))
	wantError(t, v.Remove(data), "no volume team/data")
}
