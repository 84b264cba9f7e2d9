package nodeagent

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/atomicfile"
)

// readVolume returns a consistent snapshot of a mounted ConfigMap or Secret. The kubelet writes each version to a new directory,
// points the ..data link at it and removes the old directory, so the read is repeated if the link has changed.
func readVolume(volume string) (map[string][]byte, error) {
	link := filepath.Join(volume, "..data")
	for {
		version, err := os.Readlink(link)
		if err != nil {
			return nil, err
		}
		files := map[string][]byte{}
		entries, err := os.ReadDir(filepath.Join(volume, version))
		for _, entry := range entries {
			if err == nil {
				files[entry.Name()], err = os.ReadFile(filepath.Join(volume, version, entry.Name()))
			}
		}
		if now, _ := os.Readlink(link); now == version {
			return files, err
		}
	}
}

// mirror copies a volume's files to a directory of the node.
type mirror struct {
	volume, dir string
	mode        fs.FileMode
	check       func(name string, content []byte) error
}

func checkSecret(name string, _ []byte) error { return policy.CheckName(name) }

func checkPolicy(file string, content []byte) error {
	name, ok := strings.CutSuffix(file, ".yaml")
	switch err := policy.CheckName(name); {
	case !ok:
		return errors.New("its name must end in .yaml")
	case err != nil:
		return err
	case policy.IsBuiltIn(name):
		return errors.New("it has the name of a built-in policy")
	}
	_, err := policy.Parse(name, content)
	return err
}

// mirrorVolumes copies the pod's secrets and policies to the node. It skips an invalid file, and keeps the node's older copy.
func (a *Agent) mirrorVolumes(node settings.Node, read func(volume string) (map[string][]byte, error)) (changed bool, errs error) {
	// owned lists the files that the agent wrote. The agent never replaces or removes any other file.
	var owned []string
	state := stateOf(node, "files")
	if err := state.load(&owned); err != nil {
		return false, err
	}
	wanted := map[string]bool{}
	// Secrets are copied first, so that a policy never appears before the secrets that it names.
	for _, m := range []mirror{{"secrets", node.SecretDir, 0o600, checkSecret}, {"policies", node.PolicyDir, 0o644, checkPolicy}} {
		files, err := read(filepath.Join(a.Volumes, m.volume))
		if err != nil {
			return changed, errors.Join(errs, err)
		}
		for _, name := range slices.Sorted(maps.Keys(files)) {
			path := filepath.Join(m.dir, name)
			wanted[path] = true
			present, err := os.ReadFile(path)
			if err == nil && bytes.Equal(present, files[name]) {
				continue
			}
			if _, absent := os.Lstat(path); absent == nil && !slices.Contains(owned, path) {
				err = fmt.Errorf("the node has its own %s", path)
			} else if err = m.check(name, files[name]); err == nil && !slices.Contains(owned, path) {
				// The file is recorded before it is written, so that after a crash it is not mistaken for the operator's file.
				owned = append(owned, path)
				err = state.save(owned)
			}
			if err == nil {
				err = atomicfile.Place(path, files[name], m.mode)
			}
			if err != nil {
				errs = errors.Join(errs, fmt.Errorf("%s in the %s was not taken: %w", name, m.volume, err))
				continue
			}
			changed = true
			a.Log.Print("wrote ", path)
		}
	}
	kept := slices.DeleteFunc(slices.Clone(owned), func(path string) bool {
		if wanted[path] {
			return false
		}
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			errs = errors.Join(errs, err)
			return false
		}
		a.Log.Print("removed ", path)
		return true
	})
	if len(kept) != len(owned) {
		return true, errors.Join(errs, state.save(kept))
	}
	return changed, errs
}
