package bootcache

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/vm/driver"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// build reports whether it had to save a snapshot, which takes 64 KiB.
func build(t *testing.T, c Cache, key string, failed Template) (built Template, saved bool) {
	t.Helper()
	scratch := filepath.Join(t.TempDir(), "scratch")
	built, err := c.Build(t.Context(), key, failed, scratch, func() error {
		saved = true
		return errors.Join(os.WriteFile(scratch+"/state", []byte(scratch), 0o600), os.WriteFile(scratch+"/memory", make([]byte, 60<<10), 0o600))
	})
	must(t, err)
	return built, saved
}

func TestTemplateIsBuiltOnceUnlessItFailed(t *testing.T) {
	c := Cache{Dir: t.TempDir(), MaxBytes: 1 << 20}
	if _, err := c.Open("a"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("an absent template: %v", err)
	}
	first, _ := build(t, c, "a", Template{})
	if _, saved := build(t, c, "a", Template{}); saved {
		t.Error("a good template was built again")
	}
	if _, saved := build(t, c, "a", first); !saved {
		t.Error("a template that failed was kept")
	}
}

func TestDamageIsSeen(t *testing.T) {
	for _, file := range []string{"state", "memory", manifestFile} {
		c := Cache{Dir: t.TempDir(), MaxBytes: 1 << 20}
		built, _ := build(t, c, "a", Template{})
		must(t, os.Truncate(filepath.Join(built.Dir, file), 3))
		if _, err := c.Open("a"); err == nil {
			t.Errorf("a truncated %s went unseen", file)
		}
	}
}

func TestLeastRecentlyUsedIsEvicted(t *testing.T) {
	c := Cache{Dir: t.TempDir(), MaxBytes: 150 << 10}
	for _, key := range []string{"used", "idle"} {
		built, _ := build(t, c, key, Template{})
		must(t, os.Chtimes(built.Dir, time.Time{}, time.Now().Add(-time.Hour)))
	}
	_, err := c.Open("used")
	must(t, err)
	build(t, c, "new", Template{})
	for key, kept := range map[string]bool{"used": true, "idle": false, "new": true} {
		if _, err := c.Open(key); (err == nil) != kept {
			t.Errorf("%s: %v", key, err)
		}
	}
}

func TestKeyChangesWithWhatASnapshotDependsOn(t *testing.T) {
	kernel := filepath.Join(t.TempDir(), "vmlinux")
	must(t, os.WriteFile(kernel, []byte("one"), 0o600))
	driver, shape := driver.Info{Name: "qemu", Inputs: []string{kernel}}, driver.Shape{VCPUs: 1, Memory: 256 << 20}
	seen := map[string]bool{}
	for i, change := range []func(){
		func() {},
		func() { shape.VCPUs = 2 },
		func() { driver.Emulated = true },
		func() { must(t, os.WriteFile(kernel, []byte("other"), 0o600)) },
	} {
		change()
		key, err := Key(driver, shape)
		again, _ := Key(driver, shape)
		if err != nil || seen[key] || again != key {
			t.Errorf("after change %d the key is %s, then %s: %v", i, key, again, err)
		}
		seen[key] = true
	}
}

func TestDiskIsPartOfItsTemplate(t *testing.T) {
	c := Cache{Dir: t.TempDir(), MaxBytes: 1 << 20}
	withDisk := func(key string) (disk string) {
		scratch := filepath.Join(t.TempDir(), "scratch")
		built, err := c.Build(t.Context(), key, Template{}, scratch, func() error {
			return errors.Join(os.WriteFile(scratch+"/state", nil, 0o600), os.WriteFile(scratch+"/memory", nil, 0o600),
				os.WriteFile(filepath.Join(scratch, DiskFile), make([]byte, 600<<10), 0o600))
		})
		must(t, err)
		_, err = c.Open(key)
		must(t, err)
		return filepath.Join(built.Dir, DiskFile)
	}
	for name, damage := range map[string]func(string) error{
		"changed": func(disk string) error { return os.Chtimes(disk, time.Time{}, time.Unix(1, 0)) },
		"removed": os.Remove,
	} {
		must(t, damage(withDisk(name)))
		if _, err := c.Open(name); err == nil {
			t.Errorf("a %s disk went unseen", name)
		}
	}
	first := withDisk("first")
	withDisk("second")
	if _, err := os.Stat(first); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the cache has room for one disk, and the older one gives %v", err)
	}
}
