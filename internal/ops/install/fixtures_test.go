package install

import (
	"testing"

	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredReceipt(t *testing.T) {
	want := receipt{
		Version: receiptVersion, Links: map[string]string{"/usr/local/bin/agentvm": "../lib/agentvm/current/bin/agentvm"},
		Programs: map[string]string{"/usr/local/bin/firecracker": "1234"}, Firecracker: "1.16.1", Stale: map[string]string{"containerd": "42"},
		Edits: map[string]edit{"/etc/containerd/config.toml": {Owner: "containerd", Main: "/etc/containerd/config.toml", Backup: "/etc/containerd/old", Written: "5678"}},
	}
	fixtures.Keep(t, "receipt", func(t *testing.T, dir string) {
		p := &plan{Options: Options{Root: dir, Prefix: "/usr/local"}, receipt: want}
		p.saveReceipt()
		fixtures.Must(t, p.steps[0].do())
	}, func(t *testing.T, dir string) {
		r, err := readReceipt(receiptPath(dir + "/usr/local"))
		fixtures.Must(t, err)
		fixtures.Equal(t, "the receipt", r, want)
	})
}
