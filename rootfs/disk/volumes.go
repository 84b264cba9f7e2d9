package disk

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	formatVersion = 1
	manifestFile  = "volume.json"
	diskFile      = "disk.ext4"
	// holderFile is locked by the volume's writer, and contains the writer's name.
	holderFile = "holder"
)

type manifest struct {
	Version int       `json:"version"`
	Created time.Time `json:"created"`
}

// Volumes are the disks that outlive containers.
type Volumes struct{ Dir string }

// VolumesOf returns the node's volumes.
func VolumesOf(node settings.Node) Volumes { return Volumes{filepath.Join(node.StateDir, "volumes")} }

// Volume is what `agentvm volume ls` shows.
type Volume struct {
	Name      string `json:"name"`
	Namespace string `json:"namespace"`
	Size      int64  `json:"size_bytes"`
	// Used is the space that the volume takes on the host.
	Used    int64     `json:"used_bytes"`
	Created time.Time `json:"created"`
	// Holder is empty if the volume is not claimed.
	Holder string `json:"holder"`
}

// Create makes an empty volume.
func (v Volumes) Create(ctx context.Context, ref stored.Ref, size int64) error {
	if err := errors.Join(ref.Check(), CheckSize(size)); err != nil {
		return err
	}
	content, err := json.Marshal(manifest{Version: formatVersion, Created: time.Now().UTC()})
	if err != nil {
		return err
	}
	scratch, done, err := stored.Scratch(v.Dir)
	if err != nil {
		return err
	}
	defer done()
	if err := os.WriteFile(filepath.Join(scratch, manifestFile), content, 0o600); err != nil {
		return err
	}
	if err := Format(ctx, filepath.Join(scratch, diskFile), size); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(scratch, holderFile), nil, 0o600); err != nil {
		return err
	}
	if err = stored.Publish(scratch, ref.Dir(v.Dir), false); errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("the volume %s already exists", ref)
	}
	return err
}

// Remove deletes a volume that is not in use, even a damaged one.
func (v Volumes) Remove(ref stored.Ref) error {
	_ = stored.Collect(v.Dir) // Failing to delete leftovers must not block this removal.
	claim, err := v.lock(ref, "agentvm volume rm")
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("there is no volume %s; `agentvm volume ls` lists them", ref)
	} else if err != nil {
		return err
	}
	defer claim.Release()
	return stored.Remove(ref.Dir(v.Dir))
}

// List returns the readable volumes, together with an error for any volume that cannot be read.
func (v Volumes) List() (volumes []Volume, err error) {
	refs, err := stored.List(v.Dir)
	for _, ref := range refs {
		volume, readErr := v.read(ref)
		if readErr == nil {
			volume.Holder = holderOf(ref.Dir(v.Dir))
			volumes = append(volumes, volume)
		} else if _, statErr := os.Stat(ref.Dir(v.Dir)); !errors.Is(statErr, fs.ErrNotExist) {
			err = errors.Join(err, readErr)
		}
	}
	return volumes, err
}

func (v Volumes) read(ref stored.Ref) (Volume, error) {
	var m manifest
	err := stored.ReadJSON(filepath.Join(ref.Dir(v.Dir), manifestFile), formatVersion, &m)
	path := filepath.Join(ref.Dir(v.Dir), diskFile)
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(path)
	}
	if err != nil {
		return Volume{}, fmt.Errorf("the volume %s cannot be used: %w", ref, err)
	}
	return Volume{Name: ref.Name, Namespace: ref.Namespace, Size: info.Size(), Used: sparse.Used(path), Created: m.Created}, nil
}

// missing returns the error for an unknown volume. A pod's author sees it, so it must not reveal other namespaces' names.
func (v Volumes) missing(ref stored.Ref) error {
	hint := ""
	if refs, _ := stored.List(v.Dir); slices.ContainsFunc(refs, func(r stored.Ref) bool { return r.Name == ref.Name }) {
		hint = " (one of that name belongs to another namespace)"
	}
	return fmt.Errorf("there is no volume %s%s: create it on this node with `agentvm volume create %s`", ref, hint, ref)
}
