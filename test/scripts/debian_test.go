package scripts

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestOnlyDebianIsTakenForItsMirror(t *testing.T) {
	mux := http.NewServeMux()
	for path, origin := range map[string]string{"/gh/dists/stable": "gh", "/vendor/dists/trixie": "Vendor", "/debian/dists/trixie": "Debian"} {
		mux.HandleFunc(path+"/InRelease", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintf(w, "Origin: %s\n", origin) })
	}
	server := httptest.NewServer(mux)
	defer server.Close()
	const others = "deb URL/gh stable main\ndeb URL/vendor trixie main\n"
	for name, c := range map[string]struct{ sources, want string }{
		"Ubuntu": {"deb URL/ubuntu noble main\n" + others, "http://standard.test/debian"},
		"Debian": {others + "deb URL/debian bookworm main\n", server.URL + "/debian/"},
	} {
		dir := t.TempDir()
		for file, content := range map[string]string{
			"sources.list": strings.ReplaceAll(c.sources, "URL", server.URL),
			"apt.conf":     fmt.Sprintf(`Dir::Etc %q; Dir::State::lists %[1]q; Dir::Cache %[1]q; Dir::State::status "/dev/null";`, dir),
			"mmdebstrap":   "# http://standard.test/debian\n",
		} {
			if err := os.WriteFile(dir+"/"+file, []byte(content), 0o755); err != nil {
				t.Fatal(err)
			}
		}
		cmd := exec.Command("bash", "-c", ". ../../scripts/lib.sh; . ../../scripts/debian.sh; debian_mirror")
		cmd.Env = []string{"PATH=" + dir + ":" + os.Getenv("PATH"), "APT_CONFIG=" + dir + "/apt.conf"}
		if got, err := cmd.Output(); err != nil || strings.TrimSpace(string(got)) != c.want {
			t.Errorf("%s: got %q and %v, want %s", name, got, err, c.want)
		}
	}
}
