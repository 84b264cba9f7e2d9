package plugin

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/network"
)

// The test's own program stands in for the plugin's, so that it is called as a runtime calls it.
func TestMain(m *testing.M) {
	if os.Getenv("CNI_COMMAND") != "" {
		Main()
		return
	}
	m.Run()
}

type runtime struct {
	*testing.T
	netns          *network.Namespace
	path, settings string
}

func newRuntime(t *testing.T) runtime {
	netns, err := network.New()
	if err != nil {
		t.Skipf("this needs root, as `make test-unit` has: %v", err)
	}
	t.Cleanup(func() { _ = netns.Close() })
	dir := t.TempDir()
	if os.WriteFile(dir+"/config.toml", fmt.Appendf(nil, "policy_dir = %q", dir), 0o600) != nil || os.WriteFile(dir+"/net.yaml", []byte("version: 1"), 0o600) != nil {
		t.Fatal("cannot write the settings")
	}
	return runtime{t, netns, netns.Path(), dir + "/config.toml"}
}

// call checks that the output has want, and that the plugin fails exactly if that is an error.
func (r runtime) call(command, version, more, want string) {
	r.Helper()
	cmd := exec.Command(os.Args[0])
	cmd.Env = []string{"CNI_COMMAND=" + command, "CNI_CONTAINERID=c", "CNI_NETNS=" + r.path, "CNI_IFNAME=eth0", "CNI_PATH=/none", "CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=team"}
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion": %q, "name": "n", "type": "agentvm-egress", "configPath": %q %s}`, version, r.settings, more))
	output, err := cmd.CombinedOutput()
	want, fails := strings.CutPrefix(want, "error: ")
	if fails != (err != nil) || !strings.Contains(string(output), want) {
		r.Errorf("%s %s %.80s: %v: %s", command, version, more, err, output)
	}
}

func (r runtime) ruleset() (text string) {
	_ = r.netns.Do(func() error {
		output, err := exec.Command("nft", "list", "ruleset").Output()
		text = string(output)
		return err
	})
	return text
}

const previous = `, "prevResult": {"ips": [{"version": "4", "address": "192.0.2.2/24"}, {"version": "6", "address": "2001:db8::2/64"}]}`

func TestLifecycleInEachVersion(t *testing.T) {
	r := newRuntime(t)
	allow := strings.Repeat("a-long-list.test,", 100)
	config := previous + `, "policy": "net", "runtimeConfig": {"io.kubernetes.cri.pod-annotations": {"io.agentvm.policy": "none", "io.agentvm.allow": "` + allow + `"}}`
	r.call("VERSION", "1.1.0", "", `["0.4.0","1.0.0","1.1.0"]`)
	for _, version := range []string{"0.4.0", "1.0.0", "1.1.0"} {
		r.call("CHECK", version, config, "error: no record")
		r.call("ADD", version, config, "2001:db8::2/64")
		r.call("ADD", version, config, "192.0.2.2/24")
		r.call("CHECK", version, config, "")
		r.call("CHECK", version, previous, "error: no record")
		_ = r.netns.Do(func() error {
			all, err := rules.Attachments()
			if a := all[rules.Key("n", "eth0")]; err != nil || a.Network != "net" || a.Pod.Policy != "none" || a.Pod.Namespace != "team" || *a.Pod.Allow != allow {
				t.Errorf("recorded %+v, %v", all, err)
			}
			return nil
		})
		r.call("DEL", version, config, "")
		r.call("DEL", version, `, "policy": "gone"`, "")
		if left := r.ruleset(); left != "" {
			t.Errorf("after DEL:\n%s", left)
		}
	}
	r.call("STATUS", "1.1.0", `, "policy": "net"`, "")
	r.call("STATUS", "1.1.0", `, "policy": "gone"`, `error: "code": 50`)
	r.call("GC", "1.1.0", `, "cni.dev/valid-attachments": []`, "")
	for _, r.path = range []string{"", "/no/such/namespace", r.settings} {
		r.call("DEL", "1.1.0", "", "")
	}
}

func TestBadConfigurationFailsTheAdd(t *testing.T) {
	r := newRuntime(t)
	const pod = `, "runtimeConfig": {"io.kubernetes.cri.pod-annotations": `
	for more, want := range map[string]string{
		"":                              "must come after",
		previous + `, "polcy": "net"`:   `the nearest is \"policy\"`,
		previous + `, "policy": "gone"`: "there is no policy",
		previous + pod + `{"io.agentvm.policy": "net"}}`: "may not select",
		previous + pod + `{"io.agentvm.alow": "a"}}`:     "unknown annotation",
	} {
		r.call("ADD", "1.0.0", more, "error: "+want)
	}
}

func TestRulesStayWhileThereIsATap(t *testing.T) {
	r := newRuntime(t)
	r.call("ADD", "1.0.0", previous, "")
	if err := r.netns.CreateTap(0); err != nil {
		t.Fatal(err)
	}
	r.call("DEL", "1.0.0", "", "")
	if err := r.netns.Do(rules.Check); err != nil {
		t.Error(err)
	}
}
