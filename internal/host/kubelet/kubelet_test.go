package kubelet

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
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

func TestOnlyRootsKubeletOutsideContainersCounts(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this makes a PID namespace, which needs root")
	}
	program := t.TempDir() + "/kubelet"
	if err := errors.Join(os.Symlink("/bin/sh", program), os.Chmod(filepath.Dir(program), 0o755), os.Chmod(filepath.Dir(filepath.Dir(program)), 0o755)); err != nil {
		t.Fatal(err)
	}
	for mark, attributes := range map[string]*syscall.SysProcAttr{
		"the-nodes": nil, "in-a-container": {Cloneflags: syscall.CLONE_NEWPID}, "another-users": {Credential: &syscall.Credential{Uid: 65534}},
	} {
		cmd := exec.Command(program, "-c", "echo; read line", mark)
		cmd.SysProcAttr = attributes
		input, _ := cmd.StdinPipe()
		output, _ := cmd.StdoutPipe()
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		_, err := output.Read(make([]byte, 1))
		if counts := slices.Contains(Args(), mark); err != nil || counts != (attributes == nil) {
			t.Errorf("%s counts: %t, %v", mark, counts, err)
		}
		_, _ = input.Close(), cmd.Wait()
	}
}
