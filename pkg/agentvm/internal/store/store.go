// Package store keeps the images of package agentvm, as unpacked layers that overlayfs can mount.
//
// Below the store's directory:
//
//	names/HASH.json    the record of one image; HASH is that of its name
//	layers/CHAINID/fs  one layer, which appears complete or not at all
//	.scratch-*         a download in progress
//
// Any number of processes may share a store. Each user of a layer holds a shared lock on the layer's directory, and only
// a layer that is unlocked and in no record is deleted. The lock on names/ keeps records from changing during that check.
package store

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const formatVersion = 1

// ErrNotFound means that the store, or a registry, has no image of a name.
var ErrNotFound = errors.New("no such image")

// Store is a directory of images.
type Store struct {
	Dir string
	// Limit bounds the bytes that one transfer downloads, and also the bytes that it unpacks. Zero means 64 GiB.
	Limit int64
}

// Image is the record of one image.
type Image struct {
	Version int `json:"version"`
	// Name is complete, with a registry and a tag or digest.
	Name   string        `json:"name"`
	Digest digest.Digest `json:"digest"`
	// Layers holds the chain ID of each layer, from the bottom up.
	Layers []digest.Digest `json:"layers"`

	Env  []string `json:"env,omitempty"`
	User string   `json:"user,omitempty"`
	Dir  string   `json:"dir,omitempty"`
}

// completeName expands a name as Docker does.
func completeName(name string) (string, error) {
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		return "", fmt.Errorf("%q is not an image name: %w", name, err)
	}
	return named.String(), nil
}

func (s Store) namesDir() string  { return filepath.Join(s.Dir, "names") }
func (s Store) layersDir() string { return filepath.Join(s.Dir, "layers") }

func (s Store) recordFile(name string) string {
	return filepath.Join(s.namesDir(), fmt.Sprintf("%x.json", sha256.Sum256([]byte(name))))
}

func (s Store) layerDir(id digest.Digest) string { return filepath.Join(s.layersDir(), id.Encoded()) }

// LowerDirs returns the directories of an image's layers in the order of overlayfs, from the top down.
func (s Store) LowerDirs(image Image) (dirs []string) {
	for _, id := range slices.Backward(image.Layers) {
		dirs = append(dirs, filepath.Join(s.layerDir(id), "fs"))
	}
	return dirs
}

func (s Store) makeDirs() error {
	return errors.Join(stored.MakeDir(s.namesDir()), stored.MakeDir(s.layersDir()))
}

func (s Store) lockNames() (unlock func(), err error) {
	if err := s.makeDirs(); err != nil {
		return nil, err
	}
	return filelock.Existing(s.namesDir(), filelock.Exclusive)
}

func (s Store) get(name string) (image Image, err error) {
	err = stored.ReadJSON(s.recordFile(name), formatVersion, &image)
	if errors.Is(err, fs.ErrNotExist) {
		return image, fmt.Errorf("%w: %s", ErrNotFound, name)
	}
	return image, err
}

// put records an image whose layers the caller holds.
func (s Store) put(image Image) error {
	image.Version = formatVersion
	content, err := json.Marshal(image)
	if err != nil {
		return err
	}
	unlock, err := s.lockNames()
	if err != nil {
		return err
	}
	defer unlock()
	return atomicfile.Place(s.recordFile(image.Name), content, 0o600)
}

// List returns the images, sorted by name. A record that cannot be read is an error beside the others.
func (s Store) List() (all []Image, err error) {
	entries, err := os.ReadDir(s.namesDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".json") {
			continue
		}
		var image Image
		readErr := stored.ReadJSON(filepath.Join(s.namesDir(), entry.Name()), formatVersion, &image)
		if readErr == nil {
			all = append(all, image)
		} else if !errors.Is(readErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
	}
	slices.SortFunc(all, func(a, b Image) int { return strings.Compare(a.Name, b.Name) })
	return all, err
}

// Remove deletes an image's name at once. Its layers stay for as long as another image or a Lease needs them.
func (s Store) Remove(name string) error {
	name, err := completeName(name)
	if err != nil {
		return err
	}
	err = os.Remove(s.recordFile(name))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%w: %s", ErrNotFound, name)
	} else if err != nil {
		return err
	}
	// Without the sync, a power loss could bring back a record whose layers are gone.
	if err := stored.Sync(s.namesDir()); err != nil {
		return err
	}
	return s.Collect()
}

// Collect deletes the layers that no image or Lease needs.
func (s Store) Collect() error {
	unlock, err := s.lockNames()
	if err != nil {
		return err
	}
	defer unlock()
	all, err := s.List()
	if err != nil {
		return err // The unreadable record may need any layer.
	}
	needed := map[string]bool{}
	for _, image := range all {
		for _, id := range image.Layers {
			needed[id.Encoded()] = true
		}
	}
	entries, err := os.ReadDir(s.layersDir())
	for _, entry := range entries {
		if needed[entry.Name()] {
			continue
		}
		dir := filepath.Join(s.layersDir(), entry.Name())
		if unlock, inUse := filelock.Existing(dir, filelock.IfFree); inUse == nil {
			err = errors.Join(err, stored.Remove(dir))
			unlock()
		}
	}
	return err
}

// Lease keeps layers from being deleted, until Release or the end of the process.
type Lease struct{ unlocks []func() }

// Release can be repeated.
func (l *Lease) Release() {
	for _, unlock := range l.unlocks {
		unlock()
	}
	l.unlocks = nil
}

// add fails with fs.ErrNotExist if the layer is missing.
func (l *Lease) add(dir string) error {
	unlock, err := filelock.Existing(dir, filelock.Shared)
	if err != nil {
		return err
	}
	l.unlocks = append(l.unlocks, unlock)
	// A Collect that was killed may have renamed the directory while this call waited for the lock.
	_, err = os.Stat(dir)
	return err
}

// Lease holds an image's layers. It fails with ErrNotFound if a layer has been deleted.
func (s Store) Lease(image Image) (*Lease, error) {
	lease := &Lease{}
	for _, id := range image.Layers {
		err := lease.add(s.layerDir(id))
		if errors.Is(err, fs.ErrNotExist) {
			err = fmt.Errorf("%w: a layer of %s has been removed", ErrNotFound, image.Name)
		}
		if err != nil {
			lease.Release()
			return nil, err
		}
	}
	return lease, nil
}
