package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/sparse"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/wire"
)

const manifestFile = "manifest.json"

// Templates are the workloads that users have saved by name. A clone hard-links the parts that it shares with its template, so
// the filesystem counts the references.
type Templates struct{ Dir string }

// TemplatesOf returns the node's templates.
func TemplatesOf(node settings.Node) Templates {
	return Templates{filepath.Join(node.StateDir, "saved")}
}

// linkOrCopy hard-links a read-only part if it can, and otherwise copies the part.
func linkOrCopy(ctx context.Context, p Part, to, from string) error {
	if info, err := os.Stat(from); err == nil && !p.writable() && info.Mode()&0o022 == 0 && os.Link(from, to) == nil {
		return nil
	}
	return sparse.CopyFile(ctx, to, from, modeOf(p))
}

// Gather makes the directory scratch and fills it, for Publish. It leaves nothing if it fails.
func Gather(ctx context.Context, scratch string, m *Manifest) error {
	return gather(ctx, scratch, m, true)
}

// gather leaves out the writable disk unless withDisk is set.
func gather(ctx context.Context, scratch string, m *Manifest, withDisk bool) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, os.RemoveAll(scratch))
		}
	}()
	if err := os.Mkdir(scratch, 0o700); err != nil {
		return err
	}
	for _, p := range m.Parts {
		if p.writable() && !withDisk {
			continue
		}
		if err := linkOrCopy(ctx, p, filepath.Join(scratch, p.Name), p.path); err != nil {
			return err
		}
	}
	content, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(scratch, manifestFile), content, 0o600)
}

// CheckFree refuses a name that is taken.
func (t Templates) CheckFree(ref stored.Ref) error {
	if _, err := os.Lstat(ref.Dir(t.Dir)); err == nil {
		return taken(ref)
	}
	return nil
}

// Publish syncs the directory that Gather has filled, and gives it the template's name.
func (t Templates) Publish(scratch string, ref stored.Ref, replace bool) error {
	_ = stored.Collect(t.Dir) // It is tried again at the next save.
	err := stored.Publish(scratch, ref.Dir(t.Dir), replace)
	if errors.Is(err, fs.ErrExist) {
		return errors.Join(taken(ref), os.RemoveAll(scratch))
	}
	return err
}

func taken(ref stored.Ref) error {
	return fmt.Errorf("the template %s exists: --force replaces it", ref)
}

func missing(ref stored.Ref) error {
	if ref.Namespace != "" {
		return fmt.Errorf("no template %s was saved for the Kubernetes namespace %s", ref.Name, ref.Namespace)
	}
	return fmt.Errorf("no template %s was saved for use outside Kubernetes; `agentvm template ls` lists those that there are", ref.Name)
}

// Open returns a template to clone.
func (t Templates) Open(ref stored.Ref) (*Saved, error) {
	if err := ref.Check(); err != nil {
		return nil, err
	}
	if !stored.Exists(ref.Dir(t.Dir)) {
		return nil, missing(ref)
	}
	return openDir(ref.Dir(t.Dir), "the template "+ref.String(), true)
}

// openDir reads what gather has made.
func openDir(path, title string, withDisk bool) (*Saved, error) {
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	inDir := func(name string) string { return fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), name) }
	s := &Saved{Purpose: wire.Purpose_TEMPLATE, Title: title, source: dir}
	s.fetch = func(ctx context.Context, p Part, to string) error {
		if p.writable() && !withDisk {
			return nil
		}
		return linkOrCopy(ctx, p, to, inDir(p.Name))
	}
	content, err := os.ReadFile(inDir(manifestFile))
	if err == nil {
		err = s.read(content)
	}
	if err != nil {
		s.Close()
		return nil, fmt.Errorf("%s cannot be read: %w", s.Title, err)
	}
	return s, nil
}

// Template is what `agentvm template ls` shows.
type Template struct {
	Name      string    `json:"name"`
	Namespace string    `json:"namespace"`
	Source    string    `json:"source"`
	Image     string    `json:"image"`
	VMM       string    `json:"vmm"`
	VCPUs     int       `json:"vcpus"`
	Memory    int64     `json:"memory_bytes"`
	Used      int64     `json:"used_bytes"`
	Created   time.Time `json:"created"`
}

// List returns the readable templates, together with an error for each unreadable template.
func (t Templates) List() (all []Template, err error) {
	refs, err := stored.List(t.Dir)
	for _, ref := range refs {
		s, openErr := t.Open(ref)
		if openErr != nil {
			err = errors.Join(err, openErr)
			continue
		}
		s.Close()
		row := Template{
			Name: ref.Name, Namespace: ref.Namespace, Source: s.Source, Image: s.Image, VMM: s.VMM,
			VCPUs: s.Shape.VCPUs, Memory: s.Shape.Memory, Created: s.Created,
		}
		for _, p := range s.Parts {
			row.Used += sparse.Used(filepath.Join(ref.Dir(t.Dir), p.Name))
		}
		all = append(all, row)
	}
	return all, err
}

// Remove deletes a template, even if it is damaged. Its clones keep running.
func (t Templates) Remove(ref stored.Ref) error {
	if err := ref.Check(); err != nil {
		return err
	}
	err := stored.Remove(ref.Dir(t.Dir))
	if errors.Is(err, fs.ErrNotExist) {
		return missing(ref)
	}
	return errors.Join(err, stored.Collect(t.Dir))
}
