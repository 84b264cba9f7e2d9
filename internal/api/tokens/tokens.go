// Package tokens creates and checks the API's bearer tokens. Each token's hash is in a file that is read on every request, so a
// change needs no restart.
package tokens

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

const (
	// Prefix starts every token. The token's name, "_" and a secret follow it.
	Prefix = "avm_"
	// Local owns the sandboxes of callers who need no token: those on the Unix socket or on standard input.
	Local = "local"

	version = 1
)

var (
	// ErrUnknown means that a token is malformed, wrong or removed.
	ErrUnknown = errors.New("the token is not valid")
	// ErrRevoked is the cause with which WhileValid cancels its context.
	ErrRevoked = fmt.Errorf("%w: it was removed or replaced during the request", ErrUnknown)
)

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,39}$`)

// CheckName refuses a name that is not safe in a path, a label or a header.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a token: use up to 40 lower-case letters, digits, - and _, starting with a letter or digit", name)
	}
	return nil
}

// Store is the directory that holds the tokens' hashes.
type Store string

// Info is the part of a token that is not secret.
type Info struct {
	Name    string    `json:"name"`
	Created time.Time `json:"created"`
}

type record struct {
	Version int       `json:"version"`
	SHA256  string    `json:"sha256"`
	Created time.Time `json:"created"`
}

func (s Store) path(name string) string { return filepath.Join(string(s), name+".json") }

func digest(token string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(token))) }

// Create returns a new token. With replace, it takes over the name and sandboxes of an existing token, which stops working.
func (s Store) Create(name string, replace bool) (string, error) {
	if err := CheckName(name); err != nil {
		return "", err
	}
	if _, err := os.Lstat(s.path(name)); err == nil && !replace {
		return "", fmt.Errorf("the token %s exists: --replace gives it a new secret", name)
	}
	token := Prefix + name + "_" + rand.Text()
	content, err := json.Marshal(record{version, digest(token), time.Now().UTC().Truncate(time.Second)})
	if err != nil {
		return "", err
	}
	return token, atomicfile.Place(s.path(name), append(content, '\n'), 0o600)
}

// Check verifies a token and returns its name.
func (s Store) Check(token string) (string, error) {
	rest, ok := strings.CutPrefix(token, Prefix)
	name := rest[:max(strings.LastIndexByte(rest, '_'), 0)]
	if !ok || !validName.MatchString(name) {
		return "", ErrUnknown
	}
	var r record
	if err := stored.ReadJSON(s.path(name), version, &r); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", err
	}
	if subtle.ConstantTimeCompare([]byte(digest(token)), []byte(r.SHA256)) != 1 {
		return "", ErrUnknown
	}
	return name, nil
}

// WhileValid returns a context that is cancelled within a second of the token's removal or replacement. A failure to read
// the store cancels nothing. The token is watched until ctx ends.
func (s Store) WhileValid(ctx context.Context, token string) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(time.Second):
				if _, err := s.Check(token); errors.Is(err, ErrUnknown) {
					cancel(ErrRevoked)
				}
			}
		}
	}()
	return ctx
}

// List returns the tokens, sorted by name.
func (s Store) List() (infos []Info, err error) {
	entries, err := os.ReadDir(string(s))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".json"); ok && validName.MatchString(name) {
			var r record
			if err := stored.ReadJSON(s.path(name), version, &r); err != nil {
				return nil, err
			}
			infos = append(infos, Info{name, r.Created})
		}
	}
	return infos, nil
}

// Remove makes a token stop working. Its sandboxes stay until they expire.
func (s Store) Remove(name string) error {
	if err := CheckName(name); err != nil {
		return err
	}
	if err := os.Remove(s.path(name)); errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no token is named %s", name)
	} else if err != nil {
		return err
	}
	return stored.Sync(string(s))
}
