package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	formatVersion = 1
	recordFile    = "record.json"
	imageFile     = "image.erofs"
	lockSuffix    = ".lock"
)

// Cache is a directory of flattened images. Each set of layers has a directory KEY, which only the holder of KEY.lock
// changes. Deleting any of it is safe.
type Cache struct {
	Dir      string // absolute
	MaxBytes int64
}

// CacheOf returns the node's image cache.
func CacheOf(node settings.Node) Cache {
	return Cache{Dir: filepath.Join(node.StateDir, "images"), MaxBytes: int64(node.ImageCacheSize)}
}

// record stores the digest and the origins of a set of layers. It is kept when their disk is evicted.
type record struct {
	Version int      `json:"version"`
	Digest  string   `json:"digest"`
	Layers  []origin `json:"layers"`
}

func (r Root) key() string {
	h := sha256.New()
	_, _ = fmt.Fprintln(h, formatVersion, r.userXattr())
	for _, l := range r.image {
		_, _ = fmt.Fprintf(h, "%s\x00%s\x00", l.Path, l.Stamp)
	}
	return fmt.Sprintf("%x", h.Sum(nil)[:16])
}

func (c Cache) record(key string) (r record, err error) {
	err = stored.ReadJSON(filepath.Join(c.Dir, key, recordFile), formatVersion, &r)
	return r, err
}

func (c Cache) saveRecord(key string, root Root, digest string) error {
	r := record{Version: formatVersion, Digest: digest}
	for _, l := range root.image {
		r.Layers = append(r.Layers, l.origin)
	}
	content, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return atomicfile.Place(filepath.Join(c.Dir, key, recordFile), content, 0o600)
}

// lock makes containers that start together wait for one build.
func (c Cache) lock(ctx context.Context, key string) (unlock func(), err error) {
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return nil, err
	}
	return filelock.Lock(ctx, filepath.Join(c.Dir, key+lockSuffix))
}

// link makes path a hard link to the flattened image, and builds the image if it is not cached.
func (c Cache) link(ctx context.Context, root Root, path string) error {
	key := root.key()
	tryLink := func() error {
		_ = os.Chtimes(filepath.Join(c.Dir, key), time.Time{}, time.Now()) // The time only orders eviction.
		return os.Link(filepath.Join(c.Dir, key, imageFile), path)
	}
	if err := tryLink(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	unlock, err := c.lock(ctx, key)
	if err != nil {
		return err
	}
	defer unlock()
	if err := tryLink(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	c.collect(key) // Free space for the build.
	if err := c.build(ctx, key, root); err != nil {
		return err
	}
	c.collect(key)
	return tryLink()
}

// build syncs the image before renaming it into place, so that a power loss cannot leave a truncated image.
func (c Cache) build(ctx context.Context, key string, root Root) error {
	dir := filepath.Join(c.Dir, key)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	removePartialFiles(dir)
	defer removePartialFiles(dir)
	partial := filepath.Join(dir, "partial")
	var tree *node
	if err := writeDisk(partial, func(d *disk) (_ *node, err error) {
		tree, err = c.readImage(ctx, root, d.addContent)
		return tree, err
	}); err != nil {
		return err
	}
	if err := stored.Sync(partial); err != nil {
		return err
	}
	if err := c.saveRecord(key, root, digest(tree)); err != nil {
		return err
	}
	return os.Rename(partial, filepath.Join(dir, imageFile))
}

// partialFiles lists the files that a failed or killed build left behind.
func partialFiles(dir string) (paths []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if name := entry.Name(); name != recordFile && name != imageFile {
			paths = append(paths, filepath.Join(dir, name))
		}
	}
	return paths
}

func removePartialFiles(dir string) {
	for _, path := range partialFiles(dir) {
		_ = os.Remove(path)
	}
}

// Leftovers visits the files of failed builds, and the entries whose layers are gone. It skips entries that are locked.
func (c Cache) Leftovers(visit func(path string) error) (err error) {
	for _, key := range c.keys() {
		c.ifIdle(key, func() {
			dir := filepath.Join(c.Dir, key)
			garbage := []string{dir}
			if r, err := c.record(key); err == nil && !slices.ContainsFunc(r.Layers, origin.gone) {
				garbage = partialFiles(dir)
			}
			for _, path := range garbage {
				if !absent(path) {
					err = errors.Join(err, visit(path))
				}
			}
			if absent(dir) {
				_ = os.Remove(dir + lockSuffix) // A lock file that stays takes no space.
			}
		})
	}
	return err
}

func absent(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// collect removes leftovers, and then the least recently used disks until the cache fits MaxBytes. It spares keep, whose lock the
// caller holds. Containers are unaffected, since they hold hard links. A removal that fails is retried at the next build.
func (c Cache) collect(keep string) {
	var others []fs.FileInfo
	for _, key := range c.keys() {
		if info, err := os.Stat(filepath.Join(c.Dir, key)); err == nil && key != keep {
			others = append(others, info)
		}
	}
	_ = c.Leftovers(os.RemoveAll)
	slices.SortFunc(others, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	total := c.size(keep)
	for _, other := range others {
		total += c.size(other.Name())
		if total > c.MaxBytes {
			c.ifIdle(other.Name(), func() { _ = os.Remove(filepath.Join(c.Dir, other.Name(), imageFile)) })
		}
	}
}

// keys lists the entries, including incomplete entries, and ignores other files in the directory.
func (c Cache) keys() (keys []string) {
	isKey := regexp.MustCompile(`^[0-9a-f]{32}$`).MatchString
	entries, _ := os.ReadDir(c.Dir)
	for _, entry := range entries {
		if key := strings.TrimSuffix(entry.Name(), lockSuffix); isKey(key) {
			keys = append(keys, key)
		}
	}
	return slices.Compact(keys)
}

func (c Cache) ifIdle(key string, change func()) {
	if unlock, err := filelock.Try(filepath.Join(c.Dir, key+lockSuffix)); err == nil {
		defer unlock()
		change()
	}
}

// size counts the blocks that the image takes on the disk.
func (c Cache) size(key string) int64 { return sparse.Used(filepath.Join(c.Dir, key, imageFile)) }
