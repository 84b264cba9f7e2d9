package stored

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
)

// ErrDamaged marks content that no release could have written. ErrVersion marks a format version that this release cannot read.
var (
	ErrDamaged = errors.New("damaged")
	ErrVersion = errors.New("format version")
)

// CheckVersion fails unless found is the format version that this release reads. what names the file in the error.
func CheckVersion[V comparable](what string, found, reads V) error {
	if found != reads {
		return fmt.Errorf("%s has %w %#v, and this release reads %#v", what, ErrVersion, found, reads)
	}
	return nil
}

// Decode parses JSON that has a "version" field. It fails with ErrDamaged or ErrVersion.
func Decode(what string, content []byte, version int, into any) error {
	// The version is checked first, because the fields of another version may have other types.
	var head struct{ Version *int }
	err := json.Unmarshal(content, &head)
	switch {
	case err != nil:
	case head.Version == nil:
		err = errors.New("it has no version")
	case *head.Version != version:
		return CheckVersion(what, *head.Version, version)
	default:
		err = json.Unmarshal(content, into)
	}
	if err != nil {
		return fmt.Errorf("%s is %w: %w", what, ErrDamaged, err)
	}
	return nil
}

// ReadJSON reads a file and calls Decode. If the file is missing, the error matches fs.ErrNotExist.
func ReadJSON(path string, version int, into any) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return Decode(path, content, version, into)
}
