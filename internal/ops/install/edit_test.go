package install

import (
	"encoding/json"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	ownV2 = `# Ours.
version = 2
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = true # Keep this.
`
	ownV3 = `version = 3
[plugins.'io.containerd.cri.v1.images']
  snapshotter = 'native'
`
	ownDocker = `{
    "log-opts": {"max-size": "10m"},
    "mtu": 1450,
    "runtimes": {
        "other": {"path": "/opt/other"}
    }
}
`
)

// saved returns a file as different editors save it.
func saved(text string) map[string]string {
	return map[string]string{
		"plain": text, "CRLF": strings.ReplaceAll(text, "\n", "\r\n"), "BOM": byteOrderMark + text, "unended": strings.TrimSuffix(text, "\n"),
	}
}

func (n *node) config(path string) table {
	n.Helper()
	config, err := parseTOML(path, strings.TrimPrefix(n.read(path), byteOrderMark))
	n.check(err)
	return config
}

func (n *node) hasHandler(path, plugin string) {
	n.Helper()
	want := table{
		"runtime_type": "io.containerd.agentvm.v2", "privileged_without_host_devices": true,
		"pod_annotations": []any{"io.agentvm.*"}, "container_annotations": []any{"io.agentvm.*"},
	}
	if got := runtimesOf(n.config(path), plugin)[handler]; !reflect.DeepEqual(got, want) {
		n.Errorf("the handler is %v in:\n%s", got, n.read(path))
	}
}

func (n *node) keptForm(path, own string) {
	n.Helper()
	got := n.read(path)
	if strings.Contains(own, "\r") != (strings.Count(got, "\r\n") == strings.Count(got, "\n")) && strings.Contains(got, "\n") ||
		strings.HasPrefix(own, byteOrderMark) != strings.HasPrefix(got, byteOrderMark) {
		n.Errorf("%q became %q", own, got)
	}
	backups, _ := filepath.Glob(n.Root + path + ".agentvm-*.bak")
	if len(backups) != 1 || n.read(strings.TrimPrefix(backups[0], n.Root)) != own {
		n.Errorf("the backups are %s", backups)
	}
}

func TestContainerd(t *testing.T) {
	for name, c := range map[string]struct{ text, plugin string }{
		"1": {"oom_score = 1\n", criV1}, "2": {ownV2, criV2}, "3": {ownV3, criV3}, "empty": {"", criV2}, "comments": {"# version = 3\n", criV2},
		"unstated": {strings.Replace(ownV2, "version = 2\n", "", 1), criV2},
	} {
		for form, own := range saved(c.text) {
			t.Run(name+" "+form, func(t *testing.T) {
				n := newNode(t, map[string]string{containerdConfig: own})
				n.roundTrip(func() {
					n.hasHandler(containerdConfig, c.plugin)
					n.keptForm(containerdConfig, own)
					n.contains(n.read(containerdConfig), own)
					if c.plugin != criV3 && runtimesOf(n.config(containerdConfig), c.plugin)["runc"] == nil {
						t.Error("containerd 1.7 would lose runc")
					}
				})
			})
		}
	}
	n := newNode(t, map[string]string{"/usr/bin/containerd": ""})
	n.roundTrip(func() { n.hasHandler(containerdConfig, criV2) })
}

func TestTheLastImportToNameCRIGetsTheHandler(t *testing.T) {
	n := newNode(t, map[string]string{
		containerdConfig: "imports = ['conf.d/*', 'config.toml']\n" + ownV2, "/etc/containerd/conf.d/a": ownV2, "/etc/containerd/conf.d/b": "version = 2\n",
	})
	n.roundTrip(func() {
		n.hasHandler("/etc/containerd/conf.d/a", criV2)
		if imported, _ := os.ReadDir(n.Root + "/etc/containerd/conf.d"); len(imported) != 2 {
			t.Errorf("containerd would import %v", imported)
		}
	})
}

func TestALinkedFileStaysALink(t *testing.T) {
	n := newNode(t, map[string]string{"/srv/config.toml": ownV2, "/etc/containerd/other": ""})
	n.check(os.Chmod(n.Root+"/srv/config.toml", 0o640))
	n.check(os.Symlink("/srv/config.toml", n.Root+containerdConfig))
	n.roundTrip(func() { n.hasHandler("/srv/config.toml", criV2) })
}

func TestAUsersOwnEntriesStay(t *testing.T) {
	own := map[string]string{
		containerdConfig: ownV2 + runtimeHeader(criV2, handler) + "runtime_type = '" + runtimeType + "'\npod_annotations = ['a', 'io.agentvm.*']\n",
		dockerConfig:     `{"runtimes": {"agentvm": {"runtimeType": "io.containerd.agentvm.v2", "options": {"ConfigPath": "/x"}}}}`,
	}
	n := newNode(t, own)
	n.roundTrip(func() {
		out := n.install()
		if n.contains(out, "lacks: container_annotations"); strings.Contains(out, "lacks: pod") {
			t.Error(out)
		}
		for path, text := range own {
			if n.read(path) != text {
				t.Errorf("%s became:\n%s", path, n.read(path))
			}
		}
	})
}

func TestDocker(t *testing.T) {
	for name, text := range map[string]string{
		"own": ownDocker, "none": "{\n\t\"debug\": true\n}\n", "one line": `{"debug":true }`, "null": `{"runtimes": null}`, "bare": "{}\n", "empty": "",
	} {
		for form, own := range saved(text) {
			t.Run(name+" "+form, func(t *testing.T) {
				n := newNode(t, map[string]string{dockerConfig: own})
				n.roundTrip(func() {
					var was, got table
					_ = json.Unmarshal([]byte(text), &was)
					n.check(json.Unmarshal([]byte(strings.TrimPrefix(n.read(dockerConfig), byteOrderMark)), &got))
					if was["runtimes"] == nil {
						delete(was, "runtimes")
					}
					if !covers(got, was) || dig(got, "runtimes", handler)["runtimeType"] != runtimeType {
						t.Errorf("got %v", got)
					}
					n.keptForm(dockerConfig, own)
				})
			})
		}
	}
	n := newNode(t, map[string]string{"/usr/bin/dockerd": ""})
	n.roundTrip(func() {
		n.contains(n.read(dockerConfig), "{\n  \"runtimes\": {\n    \"agentvm\": {\n      \"runtimeType\": \"io.containerd.agentvm.v2\"\n    }\n  }\n}\n")
	})
}

func TestK3s(t *testing.T) {
	const ownTemplate = "{{ template \"base\" . }}\n{{- if .SystemdCgroup }}\n# {{ toJson .Program }}\n{{- end }}\n"
	for name, c := range map[string]struct {
		files        map[string]string
		path, plugin string
	}{
		"never started":     {map[string]string{"/usr/local/bin/k3s": ""}, k3s.templateV2(), criV2},
		"old":               {map[string]string{k3s.rendered(): ownV2}, k3s.templateV2(), criV2},
		"new":               {map[string]string{k3s.rendered(): ownV3}, k3s.templateV3(), criV3},
		"own old template":  {map[string]string{k3s.rendered(): ownV3, k3s.templateV2(): ownTemplate}, k3s.templateV2(), criV2},
		"RKE2":              {map[string]string{"/var/lib/rancher/rke2/agent/etc/containerd/config.toml": ownV3}, "/var/lib/rancher/rke2/agent/etc/containerd/config-v3.toml.tmpl", criV3},
		"RKE2, not started": {map[string]string{"/usr/local/bin/rke2": ""}, rke2.templateV2(), criV2},
		"own new template":  {map[string]string{k3s.templateV2(): "unused", k3s.templateV3(): ownTemplate}, k3s.templateV3(), criV3},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, c.files)
			n.roundTrip(func() {
				n.contains(n.read(c.path), k3sBase, c.files[c.path], runtimeHeader(c.plugin, handler)+handlerKeys)
			})
		})
	}
}

func TestFilesThatCannotBeUsedStopEverything(t *testing.T) {
	for _, c := range []struct{ path, text, want string }{
		{containerdConfig, "version = 2\n[plugins\n", "/etc/containerd/config.toml, line 2"},
		{containerdConfig, "\xff\xfev\x00", "UTF-16"},
		{containerdConfig, "version = 2\nplugins = {a.b = 1}\n", "add these yourself"},
		{containerdConfig, ownV2 + runtimeHeader(criV2, handler) + "runtime_type = 'other'\n", "another runtime"},
		{containerdConfig, ownV2 + blockBegin + "\n", "without"},
		{dockerConfig, "{\n\"debug\": true,\n}", "/etc/docker/daemon.json, line 3"},
		{dockerConfig, "{ // why\n}", "line 1"},
		{dockerConfig, "{\"debug\": ", "line 1"},
		{dockerConfig, "[]", "JSON object"},
		{dockerConfig, `{"runtimes": []}`, "must be an object"},
		{dockerConfig, `{"runtimes": {"agentvm": {"path": "/other"}}}`, "another runtime"},
		{k3s.templateV2(), "{{ if .A }}\n", "config.toml.tmpl:2"},
		{settings.DefaultPath, "vmm = 'qemu'\nvmn = 1\n", `line 2: unknown setting "vmn"`},
	} {
		t.Run(c.want, func(t *testing.T) {
			n := newNode(t, map[string]string{containerdConfig: ownV2, dockerConfig: ownDocker})
			n.write(c.path, c.text)
			n.ClusterCIDRs = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
			n.refuses(c.want, "nothing was changed")
		})
	}
}

func TestChangesSinceTheInstallSurviveTheUninstall(t *testing.T) {
	const later = "[metrics]\n  address = '127.0.0.1:1'\n"
	appendLater := func(text string) string { return text + later }
	options := runtimeHeader(criV2, "runc.options") + "SystemdCgroup = true\n"
	for name, c := range map[string]struct {
		path, own     string
		change        func(string) string
		want, refusal string
	}{
		"a table":            {path: containerdConfig, own: ownV2, change: appendLater, want: ownV2 + later},
		"needs our version":  {path: containerdConfig, change: appendLater, want: versionLine + later},
		"needs our runc":     {path: containerdConfig, own: versionLine, change: func(s string) string { return s + options }, want: versionLine + "\n" + runcTable(criV2) + options},
		"a key in our table": {path: containerdConfig, own: ownV2, change: func(s string) string { return s + "snapshotter = 'x'\n" }, refusal: "move or remove"},
		"broken":             {path: containerdConfig, own: ownV2, change: func(s string) string { return s + "[" }, refusal: "config.toml, line"},
		"CRI's default": {path: containerdConfig, own: ownV2, refusal: "default_runtime_name", change: func(s string) string {
			return s + "[plugins.'" + criV2 + "'.containerd]\ndefault_runtime_name = 'agentvm'\n"
		}},
		"a template": {path: k3s.templateV2(), change: appendLater, want: k3sBase + later},
		"a number": {path: dockerConfig, own: ownDocker, want: strings.Replace(ownDocker, "1450", "9000", 1),
			change: func(s string) string { return strings.Replace(s, "1450", "9000", 1) }},
		"a space": {path: dockerConfig, own: `{"debug":true}`, want: `{"debug":true}`,
			change: func(s string) string { return strings.Replace(s, "true,", "true ,", 1) }},
		"Docker's default": {path: dockerConfig, own: ownDocker, refusal: "default-runtime",
			change: func(s string) string { return strings.Replace(s, "{", `{"default-runtime": "agentvm",`, 1) }},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, map[string]string{c.path: c.own})
			n.install()
			n.write(c.path, c.change(n.read(c.path)))
			before := n.tree()
			if _, err := n.tryUninstall(false); c.refusal != "" {
				n.contains(err, c.refusal)
				n.same("after a refusal", before)
			} else if got := n.read(c.path); err != nil || got != c.want {
				t.Errorf("got %v and\n%s\nwant\n%s", err, got, c.want)
			}
		})
	}
}

func TestInstallFollowsAChangeOfVersion(t *testing.T) {
	n := newNode(t, map[string]string{containerdConfig: versionLine})
	n.install()
	n.write(containerdConfig, strings.Replace(n.read(containerdConfig), "2", "3", 1))
	n.install()
	n.hasHandler(containerdConfig, criV3)
	if n.uninstall(); n.read(containerdConfig) != "version = 3\n" {
		t.Error(n.read(containerdConfig))
	}
}

func (n *node) settings() settings.Node {
	n.Helper()
	node, err := settings.Parse("", []byte(n.read(settings.DefaultPath)))
	n.check(err)
	return node
}

func TestClusterCIDRs(t *testing.T) {
	const manifests, server = "/etc/kubernetes/manifests/", "/var/lib/rancher/k3s/server/token"
	for want, files := range map[string]map[string]string{
		"[10.96.0.0/12 10.244.0.0/16 fd00::/108]": {
			manifests + "kube-apiserver.yaml":          "spec:\n  containers:\n  - command:\n    - --service-cluster-ip-range=10.96.0.0/12,fd00::/108\n",
			manifests + "kube-controller-manager.yaml": "spec: {containers: [{args: [--cluster-cidr, 10.244.0.0/16, --service-cluster-ip-range=10.96.0.0/12]}]}",
		},
		"[10.42.0.0/16 10.43.0.0/16]": {server: ""},
		"[10.1.0.0/16 10.3.0.0/16 fd01::/56]": {
			server: "", k3sConfig: "cluster-cidr: 10.0.0.0/16\nservice-cidr: 10.2.0.0/16\n", k3sConfig + ".d/a.yaml": "cluster-cidr: [10.1.0.0/16, 'fd01::/56']\n",
			"/etc/systemd/system/k3s.service": "ExecStart=/usr/local/bin/k3s \\\n    server \\\n\t'--service-cidr' \\\n\t'10.3.0.0/16' \\\n",
		},
		"[10.6.0.0/16]": {rke2.dir() + "/pod-manifests/kube-proxy.yaml": "spec: {containers: [{args: [--cluster-cidr=10.6.0.0/16]}]}"},
		"[10.5.0.0/16]": {"/run/flannel/subnet.env": "FLANNEL_NETWORK=10.5.0.0/16\nFLANNEL_SUBNET=10.5.1.1/24\n"},
		"[10.7.0.0/16]": {server: "", settings.DefaultPath: "cluster_cidrs = ['10.7.0.0/16']\n"},
	} {
		n := newNode(t, files)
		n.roundTrip(func() { n.contains(n.settings().ClusterCIDRs, want) })
	}
	newNode(t, nil).contains(newNode(t, map[string]string{"/usr/bin/kubelet": ""}).install(), "--cluster-cidrs")
}

func TestClusterDNS(t *testing.T) {
	const kubelet, config = "/var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\nclusterDNS:\n- 10.96.0.10\n- fd00::a\n"
	for want, files := range map[string]map[string]string{
		"[10.96.0.10 fd00::a]": {kubelet: config},
		"[10.0.0.2]":           {kubelet: config, settings.DefaultPath: "cluster_dns = ['10.0.0.2']\n"},
	} {
		n := newNode(t, files)
		n.roundTrip(func() { n.contains(n.settings().ClusterDNS, want) })
	}
}

func TestSettings(t *testing.T) {
	for form, own := range saved("# Ours.\nvmm = 'qemu'\n[namespace_ceilings]\na = 'none'\n") {
		t.Run(form, func(t *testing.T) {
			n := newNode(t, map[string]string{settings.DefaultPath: own})
			n.ClusterCIDRs, n.Settings = []netip.Prefix{netip.MustParsePrefix("10.96.0.1/12")}, []byte("vmm = 'firecracker'\ndefault_vcpus = 4\n")
			n.roundTrip(func() {
				n.keptForm(settings.DefaultPath, own)
				n.contains(n.install(), "has its own vmm, which stays")
				n.ClusterCIDRs, n.Settings = nil, nil
				n.install()
				if got := n.settings(); got.VMM != "qemu" || got.DefaultVCPUs != 4 || got.NamespaceCeilings["a"] != "none" {
					t.Errorf("got %+v", got)
				}
				n.contains(n.settings().ClusterCIDRs, "[10.96.0.0/12]")
			})
		})
	}
	n := newNode(t, nil)
	n.Settings = []byte("[namespace_ceilings]\na = 'none'\n")
	n.install()
	n.contains(n.settings().NamespaceCeilings, "a:none")
	n.Settings = []byte{}
	if n.install(); n.read(settings.DefaultPath) != "" {
		t.Error(n.read(settings.DefaultPath))
	}
	n.Settings = []byte("default_vcpus = 0")
	n.refuses("default_vcpus")
}
