package image

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// overlay is the parsed form of an overlay mount's options.
type overlay struct {
	upper    string
	lowers   []string // top first
	features []string
}

func isLowerdirOption(option string) bool { return strings.HasPrefix(option, "lowerdir") }

// splitKernelOptions splits mountinfo's options at commas, and decodes their octal escapes.
func splitKernelOptions(all string) (options []string) {
	escape := regexp.MustCompile(`\\[0-3][0-7]{2}`)
	for option := range strings.SplitSeq(all, ",") {
		options = append(options, escape.ReplaceAllStringFunc(option, func(octal string) string {
			plain, _ := strconv.Unquote(`"` + octal + `"`) // Go has the same escapes.
			return plain
		}))
	}
	return options
}

// splitPaths splits an overlayfs path list at colons, and decodes its backslash escapes.
func splitPaths(list string) (paths []string) {
	var path []byte
	for i := 0; i < len(list); i++ {
		switch {
		case list[i] == ':':
			paths, path = append(paths, string(path)), nil
			continue
		case list[i] == '\\' && i+1 < len(list):
			i++
		}
		path = append(path, list[i])
	}
	return append(paths, string(path))
}

func parseOverlay(options []string) (o overlay, err error) {
	dataOnly := false
	for _, option := range options {
		switch name, value, _ := strings.Cut(option, "="); name {
		case "upperdir":
			o.upper = strings.Join(splitPaths(value), ":")
		case "lowerdir":
			o.lowers = splitPaths(value)
		case "lowerdir+":
			o.lowers = append(o.lowers, value)
		case "datadir+":
			dataOnly = true
		case "userxattr", "metacopy", "redirect_dir":
			o.features = append(o.features, option)
		case "uidmap", "gidmap":
			return overlay{}, errors.New("a block root cannot map the image's owners into a user namespace")
		}
	}
	switch {
	case dataOnly || slices.Contains(o.lowers, ""):
		return overlay{}, fmt.Errorf("the container's root has data-only layers: %w", errNotOverlay)
	case o.upper == "" || len(o.lowers) == 0:
		return overlay{}, errors.New("a block root needs a writable snapshot to keep its disk in")
	}
	return o, nil
}

// resolve makes the paths absolute and resolves symlinks. To fit many layers into a page of options, containerd uses paths
// relative to the directory that contains each N/fs, and Docker to the directory that contains ID/diff, ID/merged and l/LINK.
func (o *overlay) resolve(mountpoint string) (err error) {
	if !filepath.IsAbs(o.upper) {
		o.upper = filepath.Join(mountpoint, "../..", o.upper)
	}
	home := filepath.Join(o.upper, "../..")
	for i, dir := range o.lowers {
		if !filepath.IsAbs(dir) {
			// Any other form is relative to somewhere else, and might name another image's layer here.
			if filepath.Dir(dir) != "l" && filepath.Base(dir) != filepath.Base(o.upper) {
				return fmt.Errorf("the root's layer %q is relative to an unknown directory", dir)
			}
			dir = filepath.Join(home, dir)
		}
		if o.lowers[i], err = filepath.EvalSymlinks(dir); err != nil {
			return fmt.Errorf("find the root's layers: %w", err)
		}
	}
	o.upper, err = filepath.EvalSymlinks(o.upper)
	return err
}
