package containerd

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	secretsName = "secrets"
	newSuffix   = ".new"
)

// persistent returns the directory that holds the sandbox's secrets and, while it is suspended, its memory.
func (s *service) persistent(id string) snapshot.Persistent {
	return snapshot.PersistentOf(s.node, s.Namespace, id)
}

func (s *service) secretsDir(id string) string {
	return filepath.Join(s.persistent(id).Dir, secretsName)
}

// makePersistent creates the persistent directory atomically. The caller holds the sandbox's lock.
func (s *service) makePersistent(id string, secrets map[string]string) error {
	dir := s.persistent(id).Dir
	scratch := dir + newSuffix
	err := errors.Join(os.RemoveAll(scratch), stored.MakeDir(filepath.Dir(dir)), os.MkdirAll(filepath.Join(scratch, secretsName), 0o700))
	for name, value := range secrets {
		err = errors.Join(err, os.WriteFile(filepath.Join(scratch, secretsName, name), []byte(value), 0o600))
	}
	if err != nil {
		return err
	}
	return stored.Publish(scratch, dir, false)
}

// upgrade creates the persistent directory for a sandbox of an earlier release, whose secrets are in the run directory until its
// task ends. The caller holds the sandbox's lock.
func (s *service) upgrade(b *box) error {
	if s.persistent(b.ID).Exists() {
		return nil
	}
	values, err := readSecrets(filepath.Join(s.dirOf(b.ID), secretsName), b)
	if err != nil {
		return err
	}
	return s.makePersistent(b.ID, values)
}

// readSecrets returns the secrets' values by name, and skips a secret whose file is missing.
func readSecrets(dir string, b *box) (map[string]string, error) {
	values := map[string]string{}
	for _, secret := range b.Network.Secrets {
		value, err := os.ReadFile(filepath.Join(dir, secret.Name))
		if err == nil {
			values[secret.Name] = string(value)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return values, nil
}

// remainingSecrets drops the secrets that were lost before upgrade ran, so that the sandbox can start and its files can be
// reached.
func (s *service) remainingSecrets(b *box) (remaining []backend.Secret, err error) {
	values, err := readSecrets(s.secretsDir(b.ID), b)
	if err != nil {
		return nil, err
	}
	for _, secret := range b.Network.Secrets {
		if _, ok := values[secret.Name]; ok {
			remaining = append(remaining, secret)
		} else {
			s.Log.Warn("a sandbox starts without a secret, whose value was lost with its last VM", "sandbox", b.ID, "secret", secret.Name)
		}
	}
	return remaining, nil
}
