// Package stored manages named objects in the state directory, such as volumes and templates. Each object is a directory that
// appears and disappears atomically. The package also checks the format version of stored files.
package stored

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	maxName, maxNamespace = 128, 63
	// noNamespace is the directory for objects outside any namespace. It is not a DNS label, so no namespace can collide with it.
	noNamespace = "_"

	lowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789"
	alphanumeric   = lowerAndDigits + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// Ref names an object. Namespace is a Kubernetes namespace, or empty.
type Ref struct{ Namespace, Name string }

// ParseRef reads NAME or NAMESPACE/NAME, and checks it.
func ParseRef(s string) (Ref, error) {
	r := Ref{Name: s}
	if namespace, name, ok := strings.Cut(s, "/"); ok && namespace != "" {
		r = Ref{namespace, name}
	}
	if err := r.Check(); err != nil {
		return Ref{}, err
	}
	return r, nil
}

// Check rejects names that are unsafe in a path or on a terminal.
func (r Ref) Check() error {
	only := func(s, allowed string) bool { return strings.Trim(s, allowed) == "" }
	switch {
	case r.Name == "":
		return errors.New("the name is empty")
	case len(r.Name) > maxName:
		return fmt.Errorf("the name %.20q... is longer than %d characters", r.Name, maxName)
	case !only(r.Name[:1], alphanumeric) || !only(r.Name, alphanumeric+"_.-"):
		return fmt.Errorf("%q is not a valid name: use letters, digits, _, . and -, and start with a letter or digit", r.Name)
	case len(r.Namespace) > maxNamespace || !only(r.Namespace, lowerAndDigits+"-") || strings.Trim(r.Namespace, "-") != r.Namespace:
		return fmt.Errorf("%.80q is not a Kubernetes namespace: use up to %d lower-case letters, digits and inner hyphens", r.Namespace, maxNamespace)
	}
	return nil
}

// String returns the form that ParseRef accepts.
func (r Ref) String() string {
	if r.Namespace == "" {
		return r.Name
	}
	return r.Namespace + "/" + r.Name
}

// Dir returns the object's directory below top. r must have passed Check.
func (r Ref) Dir(top string) string {
	return filepath.Join(top, cmp.Or(r.Namespace, noNamespace), r.Name)
}

// List returns the objects below top, sorted by namespace and name. It skips hidden entries, which are work in progress.
func List(top string) ([]Ref, error) {
	namespaces, err := subdirectories(top)
	var refs []Ref
	for _, namespace := range namespaces {
		if strings.HasPrefix(namespace, ".") {
			continue
		}
		names, listErr := subdirectories(filepath.Join(top, namespace))
		err = errors.Join(err, listErr)
		if namespace == noNamespace {
			namespace = ""
		}
		for _, name := range names {
			if r := (Ref{namespace, name}); r.Check() == nil {
				refs = append(refs, r)
			}
		}
	}
	slices.SortStableFunc(refs, func(a, b Ref) int { return cmp.Compare(a.Namespace, b.Namespace) })
	return refs, err
}

func subdirectories(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, err
}
