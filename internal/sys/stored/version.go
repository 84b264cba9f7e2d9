package stored

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
)

// ErrDamaged is for content that no release has written, and ErrVersion for another release's.
var (
	ErrDamaged = errors.New("damaged")
	ErrVersion = errors.New("format version")
)

// CheckVersion refuses any version of a format but the one that this release reads. what names it in the message.
func CheckVersion[V comparable](what string, found, reads V) error {
	if found != reads {
		return fmt.Errorf("%s has %w %#v, and this release reads %#v", what, ErrVersion, found, reads)
	}
	return nil
}

// Decode reads JSON that has a "version" field, and refuses damage or another version.
func Decode(what string, content []byte, version int, into any) error {
	// The version comes first, because another's fields may have other types.
	var head struct{ Version *int }
	switch err := json.Unmarshal(content, &head); {
	case err != nil:
		return damaged(what, err)
	case head.Version == nil:
		return damaged(what, errors.New("it has no version"))
	case *head.Version != version:
		return CheckVersion(what, *head.Version, version)
	}
	if err := json.Unmarshal(content, into); err != nil {
		return damaged(what, err)
	}
	return nil
}

func damaged(what string, cause error) error {
	return fmt.Errorf("%s is %w: %w", what, ErrDamaged, cause)
}

// ReadJSON is Decode for a file. A missing one matches fs.ErrNotExist.
func ReadJSON(path string, version int, into any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return Decode(path, content, version, into)
}
