// Package tokens makes and checks the API's bearer tokens. Each has a file with its hash, which is read for every
// request, so a change needs no restart.
package tokens

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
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
	// Prefix starts every token, which goes on with its name, "_" and a secret.
	Prefix = "avm_"
	// Local owns the sandboxes of callers who need no token: on the Unix socket, and on standard input.
	Local = "local"

	version = 1
)

// ErrUnknown is for a token that is malformed, wrong or removed.
var ErrUnknown = errors.New("the token is not valid")

var validName = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,39}$`)

// CheckName refuses a name that is not safe in a path, a label or a header.
func CheckName(name string) error {
	if !validName.MatchString(name) {
		return fmt.Errorf("%q cannot name a token: use up to 40 lower-case letters, digits, - and _, starting with a letter or digit", name)
	}
	return nil
}

// Store is the directory of the hashes.
type Store string

// Info is what can be shown of a token.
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

func digest(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// Create returns a new token. With replace, it takes over the name and sandboxes of an old one, which stops working.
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

// Check returns a token's name.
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

// List returns the tokens, by name.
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
	err := os.Remove(s.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no token is named %s", name)
	}
	if err != nil {
		return err
	}
	return stored.Sync(string(s))
}
