// Package stored keeps what users name in the state directory, such as volumes and templates. Each is a directory that
// appears and disappears in one step. It also checks the version of whatever is read back.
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
	// noNamespace is not a DNS label, so no namespace has this directory.
	noNamespace = "_"

	lowerAndDigits = "abcdefghijklmnopqrstuvwxyz0123456789"
	alphanumeric   = lowerAndDigits + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)

// Ref is a name in a Kubernetes namespace, or in none.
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

// Check refuses what is not safe in a path or on a terminal.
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

// String is what ParseRef reads.
func (r Ref) String() string {
	if r.Namespace == "" {
		return r.Name
	}
	return r.Namespace + "/" + r.Name
}

// Dir is its directory below top. r must have passed Check.
func (r Ref) Dir(top string) string {
	return filepath.Join(top, cmp.Or(r.Namespace, noNamespace), r.Name)
}

// List returns what is below top, by namespace and then name. Hidden entries are work in progress, and are left out.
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
