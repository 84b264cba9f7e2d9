// Package scripts tests the shell scripts that users run.
package scripts

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

func release(t *testing.T) []byte {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	for _, program := range []string{"firecracker", "jailer"} {
		body := "#!/bin/sh\necho mock " + program + "\n"
		_ = files.WriteHeader(&tar.Header{Name: "release-v1.16.1-x86_64/" + program + "-v1.16.1-x86_64", Size: int64(len(body))})
		_, _ = files.Write([]byte(body))
	}
	if files.Close() != nil || zipped.Close() != nil {
		t.Fatal("cannot make the archive")
	}
	return archive.Bytes()
}

func TestFirecrackerDownload(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		t.Skip("the mock holds a release for x86-64")
	}
	archive := release(t)
	mux := http.NewServeMux()
	mux.Handle("/mirror/v1.16.1/firecracker-v1.16.1-x86_64.tgz", http.RedirectHandler("/asset", http.StatusFound))
	mux.HandleFunc("/asset", func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(archive) })
	server := httptest.NewServer(mux)
	defer server.Close()
	pinMock := fmt.Sprintf("firecracker_sha256[x86_64]=%x", sha256.Sum256(archive))

	for name, c := range map[string]struct{ mirror, pin, want string }{
		"the pinned archive is installed": {"/mirror", pinMock, "mock firecracker\nmock jailer\n"},
		"another archive is discarded":    {"/mirror", "", "not 382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6"},
		"a missing archive is reported":   {"/elsewhere", pinMock, "the download failed"},
	} {
		t.Run(name, func(t *testing.T) {
			cache := t.TempDir()
			cmd := exec.Command("bash", "-c", `. ../../scripts/lib.sh; . ../../scripts/firecracker.sh; `+c.pin+`
				get_firecracker || exit; "$downloaded_firecracker/firecracker"; "$downloaded_firecracker/jailer"`)
			cmd.Env = []string{"PATH=" + os.Getenv("PATH"), "AGENTVM_CACHE=" + cache, "AGENTVM_FIRECRACKER_MIRROR=" + server.URL + c.mirror}
			output, err := cmd.CombinedOutput()
			works := strings.HasPrefix(c.want, "mock")
			if !strings.Contains(string(output), c.want) || works != (err == nil) {
				t.Errorf("got %v:\n%s", err, output)
			}
			if left, _ := filepath.Glob(cache + "/*"); works != (len(left) == 1) || len(left) > 1 {
				t.Errorf("the cache holds %s", left)
			}
		})
	}
}

func TestEnvironmentSaysWhyItHasNoFirecracker(t *testing.T) {
	tools := t.TempDir()
	for _, name := range []string{"bash", "dirname", "realpath", "dpkg", "grep"} {
		path, err := exec.LookPath(name)
		if err == nil {
			err = os.Symlink(path, filepath.Join(tools, name))
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.Command("../with-env", "--vmm", "firecracker", "--", "true")
	cmd.Env = []string{"PATH=" + tools, "AGENTVM_CACHE=" + t.TempDir()}
	if output, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(output), "not both on PATH") {
		t.Errorf("got %v:\n%s", err, output)
	}
}

func TestScriptsDownloadFirecrackerIfPathHasAnotherVersion(t *testing.T) {
	for version, want := range map[string]string{"v1.13.1": "download\n", "v1.16.1": ""} {
		dir := t.TempDir()
		for program, name := range map[string]string{"firecracker": "Firecracker", "jailer": "Jailer"} {
			if err := os.WriteFile(dir+"/"+program, []byte("#!/bin/sh\necho "+name+" "+version), 0o755); err != nil {
				t.Fatal(err)
			}
		}
		cmd := exec.Command("bash", "-c", `. ../../scripts/lib.sh; . ../../scripts/firecracker.sh
			hardware_kvm() { true; }; get_firecracker() { echo download; }; want_firecracker`)
		cmd.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), "AGENTVM_CACHE=" + t.TempDir()}
		if got, err := cmd.CombinedOutput(); err != nil || string(got) != want {
			t.Errorf("with %s: got %q and %v, want %q", version, got, err, want)
		}
	}
}
