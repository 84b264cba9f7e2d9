package backend

import (
	"encoding/base64"
	"fmt"
	"path"
	"strings"
)

const (
	fileIDPrefix = "cfile_"
	maxPath      = 1024
)

// FileID is the ID of the file at an absolute path below DataDir. It spells the path, so it is the same in every
// process and fork, and needs no record.
func FileID(absolute string) string {
	return fileIDPrefix + base64.RawURLEncoding.EncodeToString([]byte(strings.TrimPrefix(absolute, DataDir+"/")))
}

// FilePath is the absolute path that an ID stands for. What FileID cannot have made is ErrNotFound.
func FilePath(id string) (string, error) {
	name, err := base64.RawURLEncoding.DecodeString(strings.TrimPrefix(id, fileIDPrefix))
	if err == nil {
		if absolute, err := dataPath(string(name)); err == nil && FileID(absolute) == id {
			return absolute, nil
		}
	}
	return "", fmt.Errorf("file %.80q: %w", id, ErrNotFound)
}

// dataPath makes name absolute, and refuses it unless it is below DataDir. Links are the sandbox's to resolve.
func dataPath(name string) (string, error) {
	absolute := path.Clean(name)
	if !path.IsAbs(absolute) {
		absolute = path.Join(DataDir, name)
	}
	switch {
	case len(absolute) > maxPath || strings.ContainsRune(name, 0):
		return "", fmt.Errorf("%w: a path has at most %d bytes, and no NUL", ErrInvalid, maxPath)
	case !strings.HasPrefix(absolute, DataDir+"/"):
		return "", fmt.Errorf("%w: %q is not below %s", ErrInvalid, name, DataDir)
	}
	return absolute, nil
}
