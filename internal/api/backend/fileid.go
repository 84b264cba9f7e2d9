package backend

import (
	"encoding/base64"
	"fmt"
	"path"
	"strings"
)

const (
	fileIDPrefix = "cfile_"
	// MaxPath bounds an absolute path, in bytes.
	MaxPath = 1024
)

// FileID returns the ID of the file at an absolute path below DataDir. The ID encodes the path, so it is the same in every
// process and fork, and need not be stored.
func FileID(absolute string) string {
	return fileIDPrefix + base64.RawURLEncoding.EncodeToString([]byte(strings.TrimPrefix(absolute, DataDir+"/")))
}

// FilePath returns the absolute path that an ID encodes. An ID that FileID cannot have produced gives ErrNotFound.
func FilePath(id string) (string, error) {
	name, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(id, fileIDPrefix))
	if err == nil {
		if absolute, err := DataPath(string(name)); err == nil && FileID(absolute) == id {
			return absolute, nil
		}
	}
	return "", fmt.Errorf("file %.80q: %w", id, ErrNotFound)
}

// DataPath makes name absolute, and refuses it unless it is below DataDir. Symbolic links are resolved later, in the sandbox.
func DataPath(name string) (string, error) {
	absolute := path.Clean(name)
	if !path.IsAbs(absolute) {
		absolute = path.Join(DataDir, name)
	}
	switch {
	case len(absolute) > MaxPath || strings.ContainsRune(name, 0):
		return "", Invalid("a path has at most %d bytes, and no NUL", MaxPath)
	case !strings.HasPrefix(absolute, DataDir+"/"):
		return "", Invalid("%q is not below %s", name, DataDir)
	}
	return absolute, nil
}
