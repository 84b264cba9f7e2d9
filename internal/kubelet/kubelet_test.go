package kubelet

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestClusterDNSFollowsTheKubeletsOrder(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{
		"main.json": `{"clusterDNS": ["10.0.0.1", "fd00::a"]}`, "1.conf": "clusterDNS: [10.0.0.2]", "2.conf": "clusterDNS: [10.0.0.3]", "3.conf": "maxPods: 1",
	} {
		if err := os.WriteFile(dir+"/"+name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for args, want := range map[string]string{
		"--config DIR/main.json":                             "[10.0.0.1 fd00::a]",
		"--config=DIR/main.json --config-dir DIR":            "[10.0.0.3]",
		"--cluster-dns=10.0.0.4,10.0.0.5 --config-dir DIR/.": "[10.0.0.4 10.0.0.5]",
	} {
		if got := fmt.Sprint(ClusterDNS(strings.Fields(strings.ReplaceAll(args, "DIR", dir)), ReadFile)); got != want {
			t.Errorf("%s: got %s", args, got)
		}
	}
}
