package inventory

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

func TestShimWhosePIDIsReusedIsLost(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record.json")
	for start, want := range map[string]string{ownStart(): "running", "": "running", bootID() + ":1": Lost, "earlier-" + ownStart(): Lost} {
		text := fmt.Appendf(nil, `{"version":1,"status":"running","shim_pid":%d,"shim_start":%q}`, os.Getpid(), start)
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		if r, err := readRecord(path); err != nil || r.Status != want {
			t.Errorf("with the start %q, the status is %q and the error %v, want %q", start, r.Status, err, want)
		}
	}
}
