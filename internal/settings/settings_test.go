package settings

import (
	"os"
	"reflect"
	"strings"
	"testing"
	"time"
)

func TestSettingsAsPeopleTypeThem(t *testing.T) {
	const plain = "vmm = \"qemu\"\ndefault_memory = \"512Mi\"\n"
	for name, text := range map[string]string{
		"plain":            plain,
		"CRLF":             strings.ReplaceAll(plain, "\n", "\r\n"),
		"a BOM":            "\xef\xbb\xbf" + plain,
		"no final newline": strings.TrimSpace(plain),
		"Docker's units":   "vmm='qemu' # a comment\n\tdefault_memory='512m'",
		"a fraction":       "vmm='qemu'\ndefault_memory='0.5 GiB'",
		"bytes":            "vmm='qemu'\ndefault_memory=536870912",
	} {
		want := Default()
		want.VMM, want.DefaultMemory = QEMU, 512<<20
		if got, err := Parse("config.toml", []byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", name, got, err)
		}
	}
}

func TestBadSettingsSayWhatIsWrong(t *testing.T) {
	for text, want := range map[string]string{
		"\n\ndefault_vcpu = 2":               `config.toml, line 3: unknown setting "default_vcpu"; the nearest is "default_vcpus"`,
		"vmm = qemu":                         "config.toml, line 1",
		"vmm = 'kvm'":                        `must be "firecracker" or "qemu"`,
		"default_memory = 'lots'":            `line 1: default_memory is the text "lots", but must be a size, such as "512Mi"`,
		"# a comment\ndefault_vcpus = \"2\"": `config.toml, line 2: default_vcpus is the text "2", but must be a whole number, without quotes`,
		"default_vcpus = 2.0":                "default_vcpus is the decimal number 2, but must be a whole number",
		"templates = 'no'":                   "templates is the text \"no\", but must be true or false",
		"ceiling = 1":                        "ceiling is 1, but must be text in quotes",
		"cluster_dns = '10.0.0.1'":           "must be a list in square brackets, with each item an IP address",
		"cluster_cidrs = ['10.0.0.1']":       `cluster_cidrs contains the text "10.0.0.1", but each item must be a range of addresses`,
		"[namespace_ceilings]\na = true":     "line 2: namespace_ceilings.a is true, but must be text",
		"\nnamespace_ceilings = {a = []}":    "line 2: namespace_ceilings.a is a list",
		"[[vmm]]":                            "line 1: vmm is a list",
		"\n\ndefault_memory = 4Gi":           "line 3: default_memory has a value that TOML cannot read",
		"vmm = 'qemu'\naudit_size = '1Ki'":   "line 2: audit_size is 1Ki",
		"default_memory = '64Mi'":            "at least 256Mi",
		"default_memory = '2Ti'":             "at most 1Ti",
		"template_cache_size = -1":           "size",
		"default_vcpus = 0":                  "from 1 to 32",
		"deadline_factor = 0":                "from 1 to 1000",
		"state_dir = 'state'":                "absolute path",
		"\xff\xfev\x00m\x00m\x00":            "UTF-16",
		"vmm = 'qemu'\nvmm = 'qemu'":         "vmm",
	} {
		if _, err := Parse("config.toml", []byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
	if _, err := Load("/no/such/config.toml"); err == nil {
		t.Error("a file that was named and is missing gave the defaults")
	}
}

func TestEverySettingIsInTheManual(t *testing.T) {
	manual, err := os.ReadFile("../../docs/settings.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range KeysOf(reflect.TypeFor[Node](), "") {
		if !strings.Contains(string(manual), "`"+key+"`") {
			t.Errorf("docs/settings.md lacks %s", key)
		}
	}
}

func TestAnnotations(t *testing.T) {
	if err := CheckAnnotations(map[string]string{
		"io.agentvm.rootfs": "shared", "io.agentvmx.other": "x", "nerdctl/name": "x",
		"agentvm/usage.policy": "x", "example.com/policy": "x", "io.agent.policy": "x", "agentvm.example.com/owner": "x", "agentvm": "x",
		"container.apparmor.security.beta.kubernetes.io/agentvm-policy": "x",
	}); err != nil {
		t.Error(err)
	}
	for _, c := range [][3]string{
		{"io.agentvm.polcy", "none", `the nearest is "io.agentvm.policy"`},
		{"agentvm.policy", "strict", `unknown annotation "agentvm.policy"; the nearest is "io.agentvm.policy"`},
		{"agentvm/policy", "strict", `the nearest is "io.agentvm.policy"`},
		{"agentvm.io/allow", "a.test", `the nearest is "io.agentvm.allow"`},
		{"io.agentvm/idle_suspend", "5m", `the nearest is "io.agentvm.idle-suspend"`},
		{"io.agent-vm.policy", "strict", `the nearest is "io.agentvm.policy"`},
		{"io.agnetvm.policy", "strict", `the nearest is "io.agentvm.policy"`},
		{"io.containerd.agentvm.v2.policy", "strict", `the nearest is "io.agentvm.policy"`},
		{"com.agentvm.rootfs", "block", `the nearest is "io.agentvm.rootfs"`},
		{"AGENTVM_POLICY", "strict", `the nearest is "io.agentvm.policy"`},
		{"agentvm.polcy", "strict", `the nearest is "io.agentvm.policy"`},
		{"agentvm.usage.team", "a", `the nearest is "agentvm/usage.team"`},
		{"io.agentvm.usage.team", "a", `the nearest is "agentvm/usage.team"`},
		{"IO.AgentVM.RootFS", "shared", `the nearest is "io.agentvm.rootfs"`},
		{"io.agentvm.rootfs", "blok", `io.agentvm.rootfs="blok": it must be native, block or shared; the nearest is "block"`},
		{"io.agentvm.max-lifetime", "90", "such as 90s or 8h"},
		{"io.agentvm.max-lifetime", "-1h", "a second or more"},
		{"io.agentvm.idle-suspend", "0s", "neither off"},
		{"io.agentvm.disk-size", "10", "at least 16Mi"},
		{"io.agentvm.template", " ", "must name a template"},
		{"io.agentvm.volumes", "data", "NAME:/path"},
		{"io.agentvm.volumes", "data:/a:ro", "NAME:/path"},
		{"io.agentvm.volumes", "data:/a/..", "cannot be the root"},
		{"io.agentvm.volumes", "a:/x,b:/x/", "repeats"},
	} {
		if err := CheckAnnotations(map[string]string{c[0]: c[1]}); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s=%s: got %v, want %q", c[0], c[1], err, c[2])
		}
	}
}

func TestGrantHoldsRequestsToTheNode(t *testing.T) {
	node, err := Parse("test", []byte("rootfs = 'block'\nmax_disk_size = '1Gi'\nmax_lifetime = '1h'"))
	if err != nil {
		t.Fatal(err)
	}
	got, err := node.Grant(map[string]string{VolumesAnnotation: "a:/x/, b : /y", IdleSuspendAnnotation: "off"})
	want := Requested{Rootfs: BlockRoot, DiskSize: 1 << 30, MaxLifetime: Duration(time.Hour), Volumes: []VolumeMount{{"a", "/x"}, {"b", "/y"}}}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
	for reason, asked := range map[string]map[string]string{
		"1Gi at most":         {DiskSizeAnnotation: "2Gi"},
		"1h0m0s at most":      {MaxLifetimeAnnotation: "61m"},
		"by its max_lifetime": {MaxLifetimeAnnotation: "off"},
		"shared root has no":  {RootfsAnnotation: "shared", DiskSizeAnnotation: "1Gi"},
		"a native or a block": {RootfsAnnotation: "shared", TemplateAnnotation: "base"},
	} {
		if _, err := node.Grant(asked); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("%v: got %v, want %q", asked, err, reason)
		}
	}
	for _, bad := range []string{"max_lifetime = 3600", "rootfs = 'blok'", "disk_iops = -1", "max_disk_size = '5Ti'"} {
		if _, err := Parse("test", []byte(bad)); err == nil {
			t.Errorf("%s is accepted", bad)
		}
	}
}
