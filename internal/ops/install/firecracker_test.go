package install

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/version"
)

func mockArchive(t *testing.T, programs ...string) []byte {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	for _, program := range programs {
		for _, suffix := range []string{".debug", ""} {
			body := "mock " + program + suffix + "\n"
			_ = files.WriteHeader(&tar.Header{Name: "release-" + firecrackerRelease + "/" + program + "-" + firecrackerRelease + suffix, Size: int64(len(body))})
			_, _ = files.Write([]byte(body))
		}
	}
	if files.Close() != nil || zipped.Close() != nil {
		t.Fatal("cannot make the archive")
	}
	return archive.Bytes()
}

func TestFirecracker(t *testing.T) {
	archive := mockArchive(t, "firecracker", "jailer")
	var downloads atomic.Int32
	mux := http.NewServeMux()
	mux.Handle("/v1.16.1/firecracker-v1.16.1-"+machineName+".tgz", http.RedirectHandler("/asset", http.StatusFound))
	mux.HandleFunc("/asset", func(w http.ResponseWriter, _ *http.Request) { downloads.Add(1); _, _ = w.Write(archive) })
	server := httptest.NewServer(mux)
	defer server.Close()
	start := func(files map[string]string) *node {
		n := newNode(t, files)
		n.Firecracker = Firecracker{Mirror: server.URL + "/", SHA256: checksum(archive)}
		return n
	}
	own := func(n *node) string {
		return n.read("/usr/local/lib/agentvm/firecracker") + n.read("/usr/local/lib/agentvm/jailer")
	}
	placed := func(n *node) func() {
		return func() {
			n.contains(own(n), "mock firecracker\nmock jailer\n")
			n.contains(n.read("/usr/local/bin/firecracker")+n.read("/usr/local/bin/jailer"), own(n))
		}
	}
	onPath := func(dir, release string) map[string]string {
		return map[string]string{dir + "/firecracker": "#!/bin/sh\necho Firecracker " + release, dir + "/jailer": "#!/bin/sh\necho Jailer " + release}
	}

	n := start(nil)
	n.roundTrip(placed(n))
	n.Firecracker.Archive = n.Source + "/release.tgz"
	n.put(n.Firecracker.Archive, string(archive))
	n.roundTrip(placed(n))
	for _, files := range []map[string]string{
		{settings.DefaultPath: "vmm = 'qemu'"}, {settings.DefaultPath: "firecracker = '/opt/fc'"},
	} {
		start(files).roundTrip(func() {})
	}
	n = start(onPath("/usr/bin", version.Firecracker))
	n.roundTrip(func() { n.contains(own(n), "echo Firecracker", "echo Jailer") })

	// An upgrade keeps it, also from where earlier releases had it.
	n = start(map[string]string{"/usr/local/bin/firecracker": "earlier", "/usr/local/bin/jailer": "earlier"})
	n.write(receiptPath("/usr/local"), fmt.Sprintf(`{"version": 1, "firecracker": %q, "programs": {"/usr/local/bin/firecracker": %q, "/usr/local/bin/jailer": %[2]q}}`,
		version.Firecracker, checksum([]byte("earlier"))))
	for _, skip := range []bool{false, true} {
		n.put(n.Source+"/bin/agentvm", fmt.Sprint(skip))
		n.Firecracker.Skip = skip
		n.install()
		n.contains(own(n), "earlierearlier")
	}
	if downloads.Load() != 1 {
		t.Errorf("it was downloaded %d times", downloads.Load())
	}

	// An earlier release's Firecracker is replaced.
	n = start(nil)
	n.install()
	n.write(receiptPath("/usr/local"), strings.Replace(n.read(receiptPath("/usr/local")), version.Firecracker, "v1.0.0", 1))
	n.contains(n.install(), "put firecracker and jailer")

	// Another version stays where it is, and is not used.
	for _, files := range []map[string]string{onPath("/usr/bin", "v1.13.1"), onPath("/usr/local/bin", "v1.16.10"), {"/usr/local/bin/firecracker": "theirs"}} {
		n = start(files)
		n.roundTrip(func() {
			n.contains(own(n), "mock firecracker\nmock jailer\n")
			for path, content := range files {
				n.contains(n.read(path), content)
			}
		})
	}

	n = start(map[string]string{containerdConfig: ownV2})
	n.Firecracker.SHA256 = ""
	n.refuses("not " + version.FirecrackerSHA256[machineName])
	n.Firecracker.Mirror += "elsewhere"
	n.refuses("404", "--firecracker-archive")
	partial := mockArchive(t, "firecracker")
	n.Firecracker = Firecracker{Archive: n.Source + "/release.tgz"}
	n.put(n.Firecracker.Archive, string(partial))
	n.refuses("its SHA-256 is " + checksum(partial))
	n.Firecracker.SHA256 = checksum(partial)
	n.refuses("it lacks")
}

func TestTheScriptsPinTheSameFirecracker(t *testing.T) {
	script, err := os.ReadFile("../../../scripts/firecracker.sh")
	n := &node{T: t}
	n.check(err)
	n.contains(string(script), "firecracker_version="+version.Firecracker+"\n", firecrackerReleases)
	for machine, sum := range version.FirecrackerSHA256 {
		n.contains(string(script), "["+machine+"]="+sum+"\n")
	}
}
