package ocispec

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/sandbox/resources"
)

func baseSpec() *specs.Spec {
	return &specs.Spec{
		Root: &specs.Root{Path: "rootfs"}, Process: &specs.Process{Cwd: "/", ApparmorProfile: "docker-default"},
		Linux: &specs.Linux{CgroupsPath: "/host/path", Namespaces: []specs.LinuxNamespace{{Type: "network"}, {Type: "pid"}, {Type: "ipc"}}},
	}
}

func TestGuestSpecNamesNothingOnTheHost(t *testing.T) {
	bundle := t.TempDir()
	spec := baseSpec()
	spec.Linux.Namespaces[0].Path = "/run/netns/host-name"
	spec.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{{Path: "/host/hook"}}}
	spec.Mounts = []specs.Mount{
		{Destination: "/a", Source: bundle, Options: []string{"rbind", "rw", "ro", "rslave"}},
		{Destination: "/b", Source: ".", Type: "bind"},
		{Destination: "/c", Source: "/dev/null", Type: "bind"},
	}
	before, _ := json.Marshal(spec)
	got, err := Translate("id", bundle, spec, nil)
	if err != nil {
		t.Fatal(err)
	}
	if after, _ := json.Marshal(spec); string(after) != string(before) {
		t.Error("the host's spec was changed")
	}
	if profile := got.Guest.Process.ApparmorProfile; profile != "" {
		t.Errorf("the guest is given the AppArmor profile %s", profile)
	}
	got.Guest.Hostname = ""
	if guest, _ := json.Marshal(got.Guest); strings.Contains(string(guest), "host") || strings.Contains(string(guest), bundle) {
		t.Errorf("the guest's spec is %s", guest)
	}
	want := fmt.Sprintf("[{{id-0 true} %[1]s/rootfs <nil> false / id false false true 0 [] false  <nil>} "+
		"{{id-1 false} %[1]s <nil> false /a id false true true 0 [] false  <nil>} "+
		"{{id-2 false} %[1]s <nil> false /b id false false false 0 [] false  <nil>}]", bundle)
	if fmt.Sprint(got.Shares) != want || got.Netns != "/run/netns/host-name" {
		t.Errorf("the shares are %v, and the network is %s", got.Shares, got.Netns)
	}
}

func TestRefusals(t *testing.T) {
	for want, change := range map[string]func(*specs.Spec){
		"host device /dev/sda": func(s *specs.Spec) {
			s.Linux.Devices = []specs.LinuxDevice{{Path: "/dev/sda", Type: "b", Major: 1, Minor: 3}}
		},
		`"nfs" filesystem`: func(s *specs.Spec) { s.Mounts = []specs.Mount{{Type: "nfs"}} },
		"ID-mapped":        func(s *specs.Spec) { s.Mounts = []specs.Mount{{Source: "/", Options: []string{"bind", "idmap"}}} },
		"read as empty":    func(s *specs.Spec) { s.Mounts = []specs.Mount{{Source: "/proc/version", Type: "bind"}} },
		"join the ipc":     func(s *specs.Spec) { s.Linux.Namespaces[2].Path = "/proc/1/ns/ipc" },
		"seccomp listener": func(s *specs.Spec) { s.Linux.Seccomp = &specs.LinuxSeccomp{ListenerPath: "/s"} },
		"io.max": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{Unified: map[string]string{"io.max": ""}}
		},
		`AppArmor profile "no-secrets"`: func(s *specs.Spec) { s.Process.ApparmorProfile = "no-secrets" },
		"huge pages": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{HugepageLimits: []specs.LinuxHugepageLimit{{Pagesize: "1GB"}, {Pagesize: "2MB", Limit: 1 << 21}}}
		},
		"real-time": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{CPU: &specs.LinuxCPU{RealtimeRuntime: new(int64(1000))}}
		},
		"network class": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{Network: &specs.LinuxNetwork{ClassID: new(uint32(1))}}
		},
		"out-of-memory killer": func(s *specs.Spec) {
			s.Linux.Resources = &specs.LinuxResources{Memory: &specs.LinuxMemory{DisableOOMKiller: new(true)}}
		},
		"not a list of CPUs": func(s *specs.Spec) { s.Linux.Resources = &specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: "3-1"}} },
	} {
		spec := baseSpec()
		change(spec)
		if _, err := Translate("id", "/bundle", spec, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSettingsThatClientsSendUnaskedAreAccepted(t *testing.T) {
	var r specs.LinuxResources
	const unasked = `{"hugepageLimits":[{"pageSize":"2MB","limit":0}],"cpu":{"realtimeRuntime":0},"network":{"classID":0},"memory":{"swap":1,"disableOOMKiller":false}}`
	if err := json.Unmarshal([]byte(unasked), &r); err != nil {
		t.Fatal(err)
	}
	if _, err := Resources(&r); err != nil {
		t.Error(err)
	}
}

func TestLimits(t *testing.T) {
	before := resources.Limits{CPUs: 7, Memory: 7}
	for resources, want := range map[string]string{
		`{}`: "7 7",
		`{"memory":{"limit":0},"cpu":{"shares":2}}`:  "7 7",
		`{"memory":{"limit":-1},"cpu":{"quota":-1}}`: "0 0",
		`{"cpu":{"quota":150000}}`:                   "2 7",
		`{"cpu":{"quota":50000,"period":10000}}`:     "5 7",
		`{"cpu":{"cpus":"0-2,2,8"}}`:                 "4 7",
		`{"cpu":{"cpus":"0-7","quota":100000}}`:      "1 7",
		`{"unified":{"memory.max":"4096"}}`:          "7 4096",
		`{"unified":{"memory.max":"max"}}`:           "7 0",
		`{"unified":{"cpu.max":"30000 10000"}}`:      "3 7",
		`{"unified":{"cpu.max":"max"}}`:              "0 7",
	} {
		var r specs.LinuxResources
		if err := json.Unmarshal([]byte(resources), &r); err != nil {
			t.Fatal(err)
		}
		if l := Limits(&r, before); fmt.Sprint(l.CPUs, l.Memory) != want {
			t.Errorf("%s: got %+v, want %s", resources, l, want)
		}
	}
}

func TestMountPointsStayInsideTheImage(t *testing.T) {
	bundle, outside := t.TempDir(), t.TempDir()
	root := bundle + "/rootfs"
	if os.Mkdir(root, 0o755) != nil || os.Symlink(outside, root+"/link") != nil {
		t.Fatal("cannot make the image")
	}
	spec := baseSpec()
	spec.Root.Readonly = true
	spec.Mounts = []specs.Mount{{Destination: "/link/dir", Type: "tmpfs"}, {Destination: "/../../link/file", Type: "bind", Source: "/dev/null"}}
	translation, err := Translate("id", bundle, spec, nil)
	if err == nil {
		err = translation.MakeMountPoints()
	}
	escaped, _ := os.ReadDir(outside)
	made, _ := os.ReadDir(root + outside)
	if err != nil || len(escaped) != 0 || fmt.Sprint(made) != "[d dir/ - file]" {
		t.Errorf("made %v inside and %v outside: %v", made, escaped, err)
	}
}

func TestContainerInAPodJoinsOnlyItsPeers(t *testing.T) {
	peers := func(pid int) (string, bool) { return "pause", pid == 7 }
	spec := baseSpec()
	spec.Annotations = map[string]string{criPrefix + "sandbox-id": "pause"}
	spec.Linux.Resources = &specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: "0-63"}}
	spec.Linux.Namespaces = []specs.LinuxNamespace{
		{Type: "network", Path: "/proc/7/ns/net"}, {Type: "pid"}, {Type: "ipc", Path: "/proc/7/ns/ipc"}, {Type: "uts", Path: "/proc/7/ns/uts"},
	}
	got, err := Translate("id", "/bundle", spec, peers)
	if err != nil {
		t.Fatal(err)
	}
	const want = "[{mount } {cgroup } {network /run/bundles/pause/ns/net} {pid } {ipc /run/bundles/pause/ns/ipc} {uts /run/bundles/pause/ns/uts}]"
	if linux := got.Guest.Linux; fmt.Sprint(linux.Namespaces) != want || got.Guest.Hostname != "" || linux.Resources.CPU.Cpus != "" {
		t.Errorf("the namespaces are %v, the host name %q and the CPUs %q", linux.Namespaces, got.Guest.Hostname, linux.Resources.CPU.Cpus)
	}
	spec.Linux.Namespaces[2].Path = "/proc/1/ns/ipc"
	if _, err := Translate("id", "/bundle", spec, peers); err == nil {
		t.Error("it joined a stranger's namespace")
	}
}
