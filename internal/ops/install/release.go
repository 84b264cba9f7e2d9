package install

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/sys/version"
)

// Each release is a separate directory tree, which the links in PREFIX/bin reach through currentLink. A program locates its
// files from its real path, so after an upgrade a running shim keeps using the helpers of the release that started it.
const (
	libDir      = "lib/agentvm"
	releasesDir = libDir + "/releases"
	currentLink = libDir + "/current"
	cniPlugin   = "agentvm-egress"
)

var (
	required = []string{
		"bin/agentvm", "bin/containerd-shim-agentvm-v2", "bin/" + cniPlugin, libDir + "/vmlinux", libDir + "/initramfs.cpio",
		libDir + "/agentvm-fs", libDir + "/agentvm-anchor", libDir + "/agentvm-gateway", libDir + "/agentvm-toolbox",
	}
	// cniDirs are the usual directories of CNI plugins. The first is created if none exists.
	cniDirs = []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni", "/var/lib/rancher/k3s/data/cni"}
)

type releaseFile struct {
	name    string
	content []byte
	mode    fs.FileMode
}

// readRelease returns the files of a release, apart from Firecracker's.
func readRelease(source string) (files []releaseFile, err error) {
	names := slices.Clone(required)
	entries, _ := os.ReadDir(filepath.Join(source, libDir)) // If this fails, the loop below reports the first missing file.
	for _, entry := range entries {
		if name := entry.Name(); entry.Type().IsRegular() && name != receiptName && name[0] != '.' && !strings.HasSuffix(name, ".part") {
			names = append(names, libDir+"/"+name)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return slices.Contains(firecrackerPrograms, filepath.Base(name)) })
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		f, path := releaseFile{name: name, mode: 0o644}, filepath.Join(source, name)
		info, err := os.Stat(path)
		if err == nil {
			f.content, err = os.ReadFile(path)
		}
		if err != nil {
			return nil, fmt.Errorf("the release is not complete: %w", err)
		}
		if info.Mode()&0o100 != 0 {
			f.mode = 0o755
		}
		files = append(files, f)
	}
	return files, nil
}

// releaseID names a release by its version and its content.
func releaseID(files []releaseFile) string {
	sum := sha256.New()
	for _, f := range files {
		_, _ = fmt.Fprintln(sum, f.name, f.mode, checksum(f.content))
	}
	return fmt.Sprintf("%s-%x", version.Version, sum.Sum(nil)[:6])
}

func checksum(content []byte) string { return fmt.Sprintf("%x", sha256.Sum256(content)) }

func (p *plan) placeRelease(source string, firecracker []releaseFile, cniDir string) (id string, err error) {
	files, err := readRelease(source)
	if err != nil {
		return "", err
	}
	files = append(files, firecracker...)
	id = releaseID(files)
	dir, current := filepath.Join(p.Prefix, releasesDir, id), filepath.Join(p.Prefix, currentLink)
	description := "copy the programs and the guest to " + dir
	links := map[string]string{}
	for _, f := range files {
		links[filepath.Join(p.Prefix, f.name)] = f.name
		path := p.resolveParent(filepath.Join(dir, f.name))
		// Identical files are not rewritten, because a new modification time would invalidate the boot cache.
		if placed, err := os.ReadFile(path); err != nil || !bytes.Equal(placed, f.content) {
			p.add(description, func() error { return p.write(path, f.content, f.mode) })
			description = ""
		}
	}
	// agentvm runs the Firecracker in its release. These links are for the operator, and must not shadow another copy.
	for _, f := range firecracker {
		name := filepath.Base(f.name)
		if path := filepath.Join(p.Prefix, "bin", name); !p.exists(path) && p.findProgram(name) == "" {
			links[path] = f.name
		}
	}
	p.link(current, p.resolve(dir), "make it the current release")

	dirs := slices.DeleteFunc(slices.Clone(cniDirs), func(dir string) bool { return !p.exists(dir) })
	if cniDir != "" {
		dirs = []string{cniDir}
	} else if len(dirs) == 0 {
		dirs = cniDirs[:1]
	}
	for _, dir := range dirs {
		links[filepath.Join(dir, cniPlugin)] = "bin/" + cniPlugin
	}
	for _, path := range slices.Sorted(maps.Keys(links)) {
		p.link(path, filepath.Join(p.resolveParent(current), links[path]), "link "+path)
	}
	p.unlinkMissing(files)
	return id, nil
}

// unlinkMissing plans to remove the links that earlier installs made to files that this release lacks. They stay in the receipt,
// so that an uninstall still finds them if this install is killed. No sandbox needs them: a program finds its files from its real
// path, and the API writes a sandbox's spec again before each start.
func (p *plan) unlinkMissing(files []releaseFile) {
	current := p.resolveParent(filepath.Join(p.Prefix, currentLink))
	for _, path := range slices.Sorted(maps.Keys(p.receipt.Links)) {
		target := filepath.Join(filepath.Dir(p.resolveParent(path)), p.receipt.Links[path])
		name, inRelease := strings.CutPrefix(target, current+"/")
		provided := slices.ContainsFunc(files, func(f releaseFile) bool { return f.name == name }) ||
			p.DryRun && slices.Contains(firecrackerPrograms, filepath.Base(name)) // A dry run does not download Firecracker.
		if inRelease && !provided && p.isOurLink(path) {
			p.planRemoval(path)
		}
	}
}

// isOurLink reports whether a link in the receipt is unchanged since an install made it.
func (p *plan) isOurLink(path string) bool {
	target, _ := os.Readlink(p.resolveParent(path))
	return target == p.receipt.Links[path]
}

// link plans a relative symlink, which resolves correctly both inside Root and from outside it.
func (p *plan) link(path, target, description string) {
	place := p.resolveParent(path)
	target, _ = filepath.Rel(filepath.Dir(place), target) // Both are absolute.
	p.receipt.Links[path] = target
	if old, _ := os.Readlink(place); old != target {
		p.add(description, func() error { return p.change(place, func() error { return replaceLink(place, target) }) })
	}
}

// pruneReleases removes every release except keep and the releases that other processes are still running from.
func (p *plan) pruneReleases(keep string) (err error) {
	entries, _ := os.ReadDir(p.resolve(filepath.Join(p.Prefix, releasesDir))) // It need not exist.
	running := processes()
	for _, entry := range entries {
		name := filepath.Join(p.Prefix, releasesDir, entry.Name())
		dir := p.resolveParent(name)
		switch {
		case entry.Name() == keep:
		case slices.ContainsFunc(running, func(other process) bool { return strings.HasPrefix(other.link("exe"), dir+"/") }):
			p.printf("note: %s stays while it is in use; the next install or uninstall after that removes it", name)
		default:
			err = errors.Join(err, p.do(step{"remove " + name, func() error { return os.RemoveAll(dir) }}))
		}
	}
	return err
}
