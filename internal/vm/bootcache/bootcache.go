// Package bootcache is the node's cache of snapshots of freshly booted VMs, which the settings call templates. The templates that
// users save are in package snapshot.
//
// Each entry is a directory named by a key that covers all of its inputs, so a stale entry is never looked up and is eventually
// evicted. A cold boot can rebuild any entry.
package bootcache

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

const (
	formatVersion = 1
	manifestFile  = "manifest.json"
	lockSuffix    = ".lock"
)

// DiskFile is the root disk in a template whose shape has one. The saved guest has mounted it.
const DiskFile = "disk"

// Cache is a directory of templates.
type Cache struct {
	Dir      string
	MaxBytes int64
}

// Template is a cached snapshot that matched its manifest when it was opened.
type Template struct {
	Dir      string
	manifest manifest
}

// manifest detects changes to a snapshot's files. The memory file is checked only by size and modification time, because hashing
// it would take longer than the start.
type manifest struct {
	Version     int    `json:"version"`
	StateSHA256 string `json:"state_sha256"`
	MemoryBytes int64  `json:"memory_bytes"`
	MemoryMtime int64  `json:"memory_mtime_ns"`
	DiskMtime   int64  `json:"disk_mtime_ns,omitempty"`
}

// Key names the template for a driver and shape on this host.
func Key(vmm driver.Info, shape driver.Shape) (string, error) {
	var host unix.Utsname
	if err := unix.Uname(&host); err != nil {
		return "", err
	}
	h := sha256.New()
	_, _ = fmt.Fprintln(h, formatVersion, driver.KernelArgs, vmm.Name, vmm.Emulated, shape, host.Release, host.Version)
	cpu := driver.CPU()
	for _, field := range []string{
		"vendor_id", "cpu family", "model", "model name", "stepping", "microcode", "flags",
		"CPU implementer", "CPU part", "CPU variant", "CPU revision", "Features",
	} {
		_, _ = fmt.Fprintln(h, cpu[field])
	}
	for _, path := range vmm.Inputs {
		info, err := os.Stat(path)
		if err != nil {
			return "", err
		}
		_, _ = fmt.Fprintln(h, path, info.Size(), info.ModTime().UnixNano(), info.Sys().(*syscall.Stat_t).Ino)
	}
	return fmt.Sprintf("%s-%dcpu-%dmib-%x", vmm.Name, shape.VCPUs, shape.Memory>>20, h.Sum(nil)[:12]), nil
}

// Open returns a template. The error matches fs.ErrNotExist if it, or a part of it, is missing.
func (c Cache) Open(key string) (Template, error) {
	t := Template{Dir: filepath.Join(c.Dir, key)}
	if err := stored.ReadJSON(filepath.Join(t.Dir, manifestFile), formatVersion, &t.manifest); err != nil {
		return Template{}, err
	}
	found, err := describe(t.Dir)
	if err != nil {
		return Template{}, err
	}
	if found != t.manifest {
		return Template{}, fmt.Errorf("template %s has changed since it was saved", key)
	}
	_ = os.Chtimes(t.Dir, time.Time{}, time.Now()) // The time only orders eviction.
	return t, nil
}

func describe(dir string) (manifest, error) {
	state, err := os.ReadFile(filepath.Join(dir, driver.StateFile))
	if err != nil {
		return manifest{}, err
	}
	memory, err := os.Stat(filepath.Join(dir, driver.MemoryFile))
	if err != nil {
		return manifest{}, err
	}
	m := manifest{
		Version:     formatVersion,
		StateSHA256: fmt.Sprintf("%x", sha256.Sum256(state)),
		MemoryBytes: memory.Size(),
		MemoryMtime: memory.ModTime().UnixNano(),
	}
	if disk, err := os.Stat(filepath.Join(dir, DiskFile)); err == nil {
		m.DiskMtime = disk.ModTime().UnixNano()
	}
	return m, nil
}

// Build makes a template. If another process has built one meanwhile, Build returns that instead, unless it equals failed: the
// template that the caller could not restore, or zero. Build creates scratch, which must be on the cache's filesystem, and save
// writes the snapshot there. The caller removes scratch after a failure or a crash.
func (c Cache) Build(ctx context.Context, key string, failed Template, scratch string, save func() error) (Template, error) {
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return Template{}, err
	}
	// The lock makes containers that start together wait for one build.
	unlock, err := filelock.Lock(ctx, filepath.Join(c.Dir, key+lockSuffix))
	if err != nil {
		return Template{}, err
	}
	defer unlock()
	if t, err := c.Open(key); err == nil && t != failed {
		return t, nil
	}
	dir := filepath.Join(c.Dir, key)
	if err := errors.Join(os.RemoveAll(dir), os.Mkdir(scratch, 0o700)); err != nil {
		return Template{}, err
	}
	if err := save(); err != nil {
		return Template{}, err
	}
	if err := writeManifest(scratch); err != nil {
		return Template{}, err
	}
	if err := os.Rename(scratch, dir); err != nil {
		return Template{}, err
	}
	c.evict(key)
	return c.Open(key)
}

// writeManifest syncs the snapshot first, so that a power loss cannot leave a valid manifest beside incomplete files.
func writeManifest(dir string) error {
	for _, name := range []string{driver.StateFile, driver.MemoryFile, DiskFile} {
		if err := stored.Sync(filepath.Join(dir, name)); err != nil && (name != DiskFile || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	m, err := describe(dir)
	if err != nil {
		return err
	}
	content, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), content, 0o600)
}

// evict removes the least recently used templates, except keep, until the cache fits MaxBytes. Running VMs are unaffected, since
// they hold hard links or copies. A removal that fails is retried after the next build.
func (c Cache) evict(keep string) {
	entries, _ := os.ReadDir(c.Dir)
	var others []os.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.IsDir() && entry.Name() != keep {
			others = append(others, info)
		}
	}
	slices.SortFunc(others, func(a, b os.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	used := c.diskUse(keep)
	for _, info := range others {
		used += c.diskUse(info.Name())
		if used > c.MaxBytes {
			_ = os.RemoveAll(filepath.Join(c.Dir, info.Name()))
			_ = os.Remove(filepath.Join(c.Dir, info.Name()+lockSuffix))
		}
	}
}

func (c Cache) diskUse(key string) int64 {
	dir := filepath.Join(c.Dir, key)
	return sparse.Used(filepath.Join(dir, driver.StateFile), filepath.Join(dir, driver.MemoryFile), filepath.Join(dir, DiskFile))
}
