package ocispec

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/agentvm/agentvm/rootfs/share"
)

func TestHostsAreTakenOnlyFromWhereNoGuestHasWritten(t *testing.T) {
	const file, entry = "198.51.100.9 file.test\n", "2001:db8::9 flag.test\n"
	nerdctl := map[string]string{"nerdctl/extraHosts": `["flag.test:2001:db8::9"]`}
	pod := map[string]string{criPrefix + "sandbox-id": "pod", "nerdctl/extraHosts": `["flag.test:2001:db8::9"]`}
	for _, c := range []struct {
		what, path          string
		annotations         map[string]string
		readOnly, bindsRest bool
		want                string
	}{
		{"nerdctl's", "etchosts/id/hosts", nerdctl, false, false, entry},
		{"Docker's", "containers/id/hosts", nil, false, false, file},
		{"the kubelet's", "pods/uid/etc-hosts", pod, false, false, file},
		{"a pod's volume", "pods/uid/volume-subpaths/v/main/0", pod, false, false, ""},
		{"the user's", "etc-hosts", nil, false, false, ""},
		{"the user's, read-only", "hosts", nil, true, false, file},
		{"the user's, read-only inside a writable bind", "hosts", nil, true, true, ""},
	} {
		dir := t.TempDir()
		source := filepath.Join(dir, c.path)
		if os.MkdirAll(filepath.Dir(source), 0o700) != nil || os.WriteFile(source, []byte(file), 0o600) != nil {
			t.Fatal("cannot write the file")
		}
		translation := &Translation{id: "id", Shares: []share.Share{
			{Source: dir, Target: "/w", ReadOnly: !c.bindsRest}, {Source: source, Target: "/etc/hosts", ReadOnly: c.readOnly},
		}}
		if got, found, err := translation.Hosts(c.annotations); got != c.want || found != (got != "") || err != nil {
			t.Errorf("%s: got %q, %t, %v", c.what, got, found, err)
		}
	}
}
