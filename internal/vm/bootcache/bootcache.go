// Package bootcache is the node's cache of snapshots of freshly booted VMs. The templates that users save are in package
// snapshot.
//
// Each is a directory, named by a key that covers everything it depends on, so a stale one is never found and
// ages out. The cache holds nothing that a cold boot cannot make again.
package bootcache

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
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

// Cache is a directory of templates.
type Cache struct {
	Dir      string
	MaxBytes int64
}

// Template is a snapshot that was whole when it was opened.
type Template struct {
	Dir      string
	manifest manifest
}

// manifest shows whether the files are as they were saved. Hashing the memory would cost more than the start it
// serves, so that is known by its size and time.
type manifest struct {
	Version     int    `json:"version"`
	StateSHA256 string `json:"state_sha256"`
	MemoryBytes int64  `json:"memory_bytes"`
	MemoryMtime int64  `json:"memory_mtime_ns"`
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
	content, err := os.ReadFile(filepath.Join(t.Dir, manifestFile))
	if err != nil {
		return Template{}, err
	}
	if err := json.Unmarshal(content, &t.manifest); err != nil {
		return Template{}, fmt.Errorf("the manifest of template %s is damaged: %w", key, err)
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
	return manifest{
		Version:     formatVersion,
		StateSHA256: fmt.Sprintf("%x", sha256.Sum256(state)),
		MemoryBytes: memory.Size(),
		MemoryMtime: memory.ModTime().UnixNano(),
	}, nil
}

// Build makes a template, unless another process has meanwhile made one other than failed, which may be zero.
// save writes a snapshot into scratch, a new directory on the cache's filesystem that the caller removes if Build
// fails or dies.
func (c Cache) Build(ctx context.Context, key string, failed Template, scratch string, save func() error) (Template, error) {
	unlock, err := c.lock(ctx, key)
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
	if err := seal(scratch); err != nil {
		return Template{}, err
	}
	if err := os.Rename(scratch, dir); err != nil {
		return Template{}, err
	}
	c.evict(key)
	return c.Open(key)
}

// seal writes the manifest once the snapshot is on disk, so that no power loss leaves one that looks whole.
func seal(dir string) error {
	for _, name := range []string{driver.StateFile, driver.MemoryFile} {
		if err := stored.Sync(filepath.Join(dir, name)); err != nil {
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

// lock makes containers that start together wait for one build.
func (c Cache) lock(ctx context.Context, key string) (unlock func(), err error) {
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return nil, err
	}
	return filelock.Lock(ctx, filepath.Join(c.Dir, key+lockSuffix))
}

// evict removes the least recently used templates until the cache fits its cap. Running VMs have their own links
// or copies. What cannot be removed now is tried again after the next build.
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
		if used += c.diskUse(info.Name()); used > c.MaxBytes {
			_ = os.RemoveAll(filepath.Join(c.Dir, info.Name()))
			_ = os.Remove(filepath.Join(c.Dir, info.Name()+lockSuffix))
		}
	}
}

func (c Cache) diskUse(key string) int64 {
	return sparse.Used(filepath.Join(c.Dir, key, driver.StateFile), filepath.Join(c.Dir, key, driver.MemoryFile))
}
