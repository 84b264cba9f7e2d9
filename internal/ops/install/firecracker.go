package install

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"runtime"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/version"
)

const (
	firecrackerReleases = "https://github.com/firecracker-microvm/firecracker/releases/download"
	maxArchive          = 256 << 20
	downloadDeadline    = 10 * time.Minute
)

var (
	firecrackerPrograms = []string{"firecracker", "jailer"}
	machineName         = map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	firecrackerRelease  = version.Firecracker + "-" + machineName
)

// Firecracker says where to get it. The zero value downloads the pinned release.
type Firecracker struct {
	Skip bool
	// Archive is a file to use in place of a download, and Mirror an address in place of the project's releases.
	Archive, Mirror string
	// SHA256 replaces the pinned checksum.
	SHA256 string
}

// chooseFirecracker returns the programs that the release gets, so that it depends on none that the node's PATH has.
// A copy of the right version on the node saves the download.
func (p *plan) chooseFirecracker(ctx context.Context, node settings.Node, from Firecracker) ([]releaseFile, error) {
	if defaults := settings.Default(); node.Firecracker != defaults.Firecracker || node.Jailer != defaults.Jailer {
		p.note("Firecracker is not installed, because the settings name its programs")
		return nil, nil
	}
	if from.Archive == "" || from.Skip {
		if installed := p.installedFirecracker(); installed != nil || from.Skip || node.VMM != settings.Firecracker {
			return installed, nil
		}
		if found := p.findFirecracker(ctx); found != nil {
			p.add("copy the node's firecracker and jailer "+version.Firecracker, func() error { return nil })
			p.receipt.Firecracker = version.Firecracker
			return found, nil
		}
	}
	source := cmp.Or(from.Archive, fmt.Sprintf("%s/%s/firecracker-%s.tgz",
		strings.TrimRight(cmp.Or(from.Mirror, firecrackerReleases), "/"), version.Firecracker, firecrackerRelease))
	var files []releaseFile
	if !p.DryRun || from.Archive != "" {
		programs, err := from.get(ctx, source)
		if err != nil {
			return nil, fmt.Errorf("get Firecracker from %s: %w\n--firecracker-archive names a copy of that file, and --no-firecracker goes on without it", source, err)
		}
		for _, name := range firecrackerPrograms {
			files = append(files, firecrackerFile(name, programs[name]))
		}
	}
	if files == nil || !reflect.DeepEqual(files, p.installedFirecracker()) {
		p.add(fmt.Sprintf("put firecracker and jailer %s in the release, from %s", version.Firecracker, source), func() error { return nil })
	}
	p.receipt.Firecracker = version.Firecracker
	return files, nil
}

func firecrackerFile(name string, content []byte) releaseFile {
	return releaseFile{name: libDir + "/" + name, content: content, mode: 0o755}
}

// installedFirecracker returns the programs of the current release, if they are of the right version.
func (p *plan) installedFirecracker() []releaseFile {
	return p.readFirecracker(func(name string) string {
		if p.receipt.Firecracker != version.Firecracker {
			return ""
		}
		// Earlier releases kept them on PATH.
		if path := filepath.Join(p.Prefix, "bin", name); p.isOurProgram(path) && !p.exists(filepath.Join(p.Prefix, libDir, name)) {
			return path
		}
		return filepath.Join(p.Prefix, currentLink, libDir, name)
	})
}

// findFirecracker returns the programs on the node's PATH, if they say that they are of the right version.
func (p *plan) findFirecracker(ctx context.Context) []releaseFile {
	return p.readFirecracker(func(name string) string {
		path := cmp.Or(p.findProgram(filepath.Join(p.Prefix, "bin", name)), p.findProgram(name))
		if path == "" {
			return ""
		}
		output, _ := exec.CommandContext(ctx, p.at(path), "--version").Output() // One that cannot say is of no use.
		if first, _, _ := strings.Cut(string(output), "\n"); !strings.HasSuffix(first, " "+version.Firecracker) {
			return ""
		}
		return path
	})
}

// readFirecracker returns both programs or nothing. locate returns a program's path, or nothing.
func (p *plan) readFirecracker(locate func(name string) string) (files []releaseFile) {
	for _, name := range firecrackerPrograms {
		path := locate(name)
		if path == "" {
			return nil
		}
		content, err := os.ReadFile(p.at(path))
		if err != nil {
			return nil
		}
		files = append(files, firecrackerFile(name, content))
	}
	return files
}

// isOurProgram reports whether an install put that very content there.
func (p *plan) isOurProgram(path string) bool {
	content, err := os.ReadFile(p.at(path))
	return err == nil && checksum(content) == p.receipt.Programs[path]
}

// get checks the archive before it looks inside.
func (f Firecracker) get(ctx context.Context, source string) (map[string][]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, downloadDeadline)
	defer cancel()
	var file io.ReadCloser
	var err error
	if f.Archive != "" {
		file, err = os.Open(source)
	} else {
		file, err = download(ctx, source)
	}
	if err != nil {
		return nil, err
	}
	defer file.Close() //nolint:errcheck // It is only read.
	archive, err := io.ReadAll(io.LimitReader(file, maxArchive))
	if err != nil {
		return nil, err
	}
	if found, wanted := checksum(archive), cmp.Or(f.SHA256, version.FirecrackerSHA256[machineName]); !strings.EqualFold(found, wanted) {
		return nil, fmt.Errorf("its SHA-256 is %s, not %s", found, wanted)
	}
	return unpackFirecracker(archive)
}

func download(ctx context.Context, url string) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	// Otherwise a server that calls the archive's compression an encoding would have it undone.
	request.Header.Set("Accept-Encoding", "identity")
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	if response.StatusCode != http.StatusOK {
		return nil, errors.Join(errors.New("the server answered "+response.Status), response.Body.Close())
	}
	return response.Body, nil
}

func unpackFirecracker(archive []byte) (map[string][]byte, error) {
	unzipped, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return nil, err
	}
	programs := map[string][]byte{}
	for files := tar.NewReader(unzipped); len(programs) < len(firecrackerPrograms); {
		header, err := files.Next()
		if err == io.EOF {
			return nil, fmt.Errorf("it lacks firecracker-%s or jailer-%[1]s", firecrackerRelease)
		} else if err != nil {
			return nil, err
		}
		for _, name := range firecrackerPrograms {
			if header.Typeflag != tar.TypeReg || filepath.Base(header.Name) != name+"-"+firecrackerRelease {
				continue
			}
			if programs[name], err = io.ReadAll(files); err != nil {
				return nil, err
			}
		}
	}
	return programs, nil
}
