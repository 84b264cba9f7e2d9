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
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/version"
)

const (
	firecrackerReleases = "https://github.com/firecracker-microvm/firecracker/releases/download"
	maxArchive          = 256 << 20
	downloadTimeout     = 10 * time.Minute
)

var (
	firecrackerPrograms = []string{"firecracker", "jailer"}
	machineName         = map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	firecrackerRelease  = version.Firecracker + "-" + machineName
)

// Firecracker says where an install gets Firecracker from. The zero value downloads the pinned release.
type Firecracker struct {
	Skip bool
	// Archive is a local file to use instead of a download. Mirror is a URL that replaces the official download site.
	Archive, Mirror string
	// SHA256 replaces the pinned checksum.
	SHA256 string
}

// chooseFirecracker returns the firecracker and jailer to bundle with the release, so that it does not depend on the node's PATH.
// If the node already has the right version, that copy is used instead of a download.
func (p *plan) chooseFirecracker(ctx context.Context, node settings.Node, from Firecracker) (files []releaseFile, err error) {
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
	if !p.DryRun || from.Archive != "" {
		if files, err = from.get(ctx, source); err != nil {
			return nil, fmt.Errorf("get Firecracker from %s: %w\n--firecracker-archive names a copy of that file, and --no-firecracker goes on without it", source, err)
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

// installedFirecracker returns the programs of the current release, if they have the pinned version.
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

// findFirecracker returns the programs on the node's PATH, if they report the pinned version.
func (p *plan) findFirecracker(ctx context.Context) []releaseFile {
	return p.readFirecracker(func(name string) string {
		path := cmp.Or(p.findProgram(filepath.Join(p.Prefix, "bin", name)), p.findProgram(name))
		if path == "" {
			return ""
		}
		output, _ := exec.CommandContext(ctx, p.resolve(path), "--version").Output() // A program that fails here has no matching version.
		if first, _, _ := strings.Cut(string(output), "\n"); !strings.HasSuffix(first, " "+version.Firecracker) {
			return ""
		}
		return path
	})
}

// readFirecracker returns both programs, or nil if either is missing. locate returns a program's path, or "".
func (p *plan) readFirecracker(locate func(name string) string) (files []releaseFile) {
	for _, name := range firecrackerPrograms {
		path := locate(name)
		if path == "" {
			return nil
		}
		content, err := os.ReadFile(p.resolve(path))
		if err != nil {
			return nil
		}
		files = append(files, firecrackerFile(name, content))
	}
	return files
}

// isOurProgram reports whether the file at path is unchanged since an install wrote it.
func (p *plan) isOurProgram(path string) bool {
	content, err := os.ReadFile(p.resolve(path))
	return err == nil && checksum(content) == p.receipt.Programs[path]
}

// get reads or downloads the release archive, and verifies its checksum before it unpacks the programs.
func (f Firecracker) get(ctx context.Context, source string) ([]releaseFile, error) {
	ctx, cancel := context.WithTimeout(ctx, downloadTimeout)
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
	// Without this header, Go would decompress an archive that is labelled as gzip-encoded, and break its checksum.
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

func unpackFirecracker(archive []byte) ([]releaseFile, error) {
	unzipped, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return nil, err
	}
	programs := make([]releaseFile, len(firecrackerPrograms))
	for files := tar.NewReader(unzipped); slices.ContainsFunc(programs, func(f releaseFile) bool { return f.name == "" }); {
		header, err := files.Next()
		if err == io.EOF {
			return nil, fmt.Errorf("it lacks firecracker-%s or jailer-%[1]s", firecrackerRelease)
		} else if err != nil {
			return nil, err
		}
		name, versioned := strings.CutSuffix(filepath.Base(header.Name), "-"+firecrackerRelease)
		if i := slices.Index(firecrackerPrograms, name); i >= 0 && versioned && header.Typeflag == tar.TypeReg {
			content, err := io.ReadAll(files)
			if err != nil {
				return nil, err
			}
			programs[i] = firecrackerFile(name, content)
		}
	}
	return programs, nil
}
