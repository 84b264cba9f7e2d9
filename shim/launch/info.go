package launch

import (
	"encoding/json"
	"fmt"
	"io"
	"os"

	"github.com/containerd/containerd/api/types"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/agentvm/agentvm/internal/sys/version"
)

// printInfo describes the runtime, and echoes the options on its input.
func printInfo() error {
	yes, no := new(true), new(false)
	supported, err := json.Marshal(features.Features{
		OCIVersionMin: "1.0.0",
		OCIVersionMax: specs.Version,
		Hooks:         []string{"prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"},
		MountOptions:  []string{"bind", "rbind", "ro", "rro", "rw", "rrw", "nosuid", "nodev", "noexec", "private", "rprivate", "idmap", "ridmap"},
		Linux: &features.Linux{
			Namespaces:      []string{"cgroup", "ipc", "mount", "network", "pid", "time", "user", "uts"},
			Cgroup:          &features.Cgroup{V1: yes, V2: yes},
			Seccomp:         &features.Seccomp{Enabled: yes},
			Apparmor:        &features.Apparmor{Enabled: no},
			Selinux:         &features.Selinux{Enabled: no},
			IntelRdt:        &features.IntelRdt{Enabled: no},
			MountExtensions: &features.MountExtensions{IDMap: &features.IDMap{Enabled: yes}},
		},
	})
	if err != nil {
		return err
	}
	info := &types.RuntimeInfo{
		Name:     Runtime,
		Version:  &types.RuntimeVersion{Version: version.Version},
		Features: &anypb.Any{TypeUrl: "types.containerd.io/opencontainers/runtime-spec/1/features/Features", Value: supported},
	}
	options, err := io.ReadAll(os.Stdin)
	if err == nil && len(options) > 0 {
		info.Options = &anypb.Any{}
		err = proto.Unmarshal(options, info.Options)
	}
	if err != nil {
		return fmt.Errorf("read the runtime's options: %w", err)
	}
	return printMessage(info)
}
