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
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/version"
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

func (p *plan) placeFirecracker(ctx context.Context, node settings.Node, from Firecracker) error {
	if from.Skip || node.VMM != settings.Firecracker && from.Archive == "" {
		return nil
	}
	if defaults := settings.Default(); node.Firecracker != defaults.Firecracker || node.Jailer != defaults.Jailer {
		p.note("Firecracker is not installed, because the settings name its programs")
		return nil
	}
	bin := filepath.Join(p.Prefix, "bin")
	var ours, others []string
	for _, name := range firecrackerPrograms {
		if path := filepath.Join(bin, name); p.isOurProgram(path) {
			ours = append(ours, path)
		} else if found := cmp.Or(p.findProgram(path), p.findProgram(name)); found != "" {
			others = append(others, found)
		}
	}
	switch all := len(firecrackerPrograms); {
	case len(ours) == all && p.receipt.Firecracker == version.Firecracker:
		return nil
	case len(others) == all:
		p.note("Firecracker is not installed, because %s is there already", others[0])
		return nil
	case len(others) > 0:
		return fmt.Errorf("the node has %s but not both of firecracker and jailer: add the other, or remove it", others[0])
	}

	source := cmp.Or(from.Archive, fmt.Sprintf("%s/%s/firecracker-%s.tgz",
		strings.TrimRight(cmp.Or(from.Mirror, firecrackerReleases), "/"), version.Firecracker, firecrackerRelease))
	words := fmt.Sprintf("put firecracker and jailer %s in %s, from %s", version.Firecracker, bin, source)
	if p.DryRun && from.Archive == "" {
		p.add(words, nil)
		return nil
	}
	programs, err := from.get(ctx, source)
	if err != nil {
		return fmt.Errorf("get Firecracker from %s: %w\n--firecracker-archive names a copy of that file, and --no-firecracker goes on without it", source, err)
	}
	p.receipt.Firecracker = version.Firecracker
	for _, name := range firecrackerPrograms {
		path := filepath.Join(bin, name)
		p.receipt.Programs[path] = checksum(programs[name])
		p.add(words, func() error { return p.write(p.inside(path), programs[name], 0o755) })
		words = ""
	}
	return nil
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
