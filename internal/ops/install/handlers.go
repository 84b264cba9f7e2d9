package install

import (
	"cmp"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/sys/cmdline"
)

// Daemon describes a running containerd or Docker, and whether it is configured for agentvm.
type Daemon struct {
	Name, Config string
	// Registered is true if the configuration contains the agentvm runtime.
	Registered bool
	// Restart is the command that makes the daemon load an edited configuration. It is empty if no restart is pending.
	Restart string
}

// Handlers describes the container daemons that run on the node.
type Handlers struct {
	// CRI lists each containerd that serves Kubernetes. Other containerd clients name the shim, and need no handler.
	CRI    []Daemon
	Docker []Daemon
	// Containerd is true if any containerd runs, and Kubernetes if a kubelet does.
	Containerd, Kubernetes bool
	// OtherRuntime is the kubelet's runtime endpoint, if it is known to belong to a runtime other than containerd.
	OtherRuntime string
}

// FindHandlers reads the configuration that each running daemon uses, which may differ from the file that an install edited.
func FindHandlers(options Options) (h Handlers, err error) {
	options.DryRun = true
	p, err := newPlan(options)
	if err != nil {
		return h, err
	}
	for _, kubelet := range append(p.daemons("kubelet"), p.daemons("kubelite")...) {
		h.Kubernetes = true
		for _, endpoint := range cmdline.FlagValues(kubelet.args(), "container-runtime-endpoint") {
			if slices.Contains([]string{"crio.sock", "cri-dockerd.sock"}, filepath.Base(endpoint)) {
				h.OtherRuntime = endpoint
			}
		}
	}
	for _, pid := range p.daemons("containerd") {
		h.Containerd = true
		d := Daemon{Name: pid.owner(), Config: pid.pathFlag(containerdConfig, "config", "c")}
		if i := slices.IndexFunc(distributions, func(k distribution) bool { return k.name == d.Name }); i >= 0 {
			h.Kubernetes, d.Config = true, distributions[i].rendered()
		}
		files, err := p.loadContainerd(d.Config)
		if err != nil {
			return h, err
		}
		if d.Name == forDocker || disablesCRI(files) {
			continue
		}
		d.Registered = slices.ContainsFunc(files, configFile.hasHandler)
		if p.isStale(d.Name) && (d.Registered || d.Name != forContainerd) {
			d.Registered, d.Restart = true, restartCommand(d.Name)
		}
		h.CRI = append(h.CRI, d)
	}
	for _, pid := range p.daemons("dockerd") {
		d := Daemon{Name: forDocker, Config: pid.pathFlag(dockerConfig, "config-file")}
		file, openErr := p.open(d.Config)
		f, err := parseDaemonFile(file)
		if err := cmp.Or(openErr, err); err != nil {
			return h, err
		}
		d.Registered = f.entry != nil
		h.Docker = append(h.Docker, d)
	}
	return h, nil
}

func (f configFile) hasHandler() bool {
	return slices.ContainsFunc(criPlugins, func(plugin string) bool {
		return dig(runtimesOf(f.config, plugin), handler)["runtime_type"] == runtimeType
	})
}

// pathFlag returns the file that a flag of the process names, or else standard. The daemons also accept flags with one dash.
func (pid process) pathFlag(standard string, names ...string) string {
	args := pid.args()
	for i, arg := range args {
		if strings.HasPrefix(arg, "-") && !strings.HasPrefix(arg, "--") {
			args[i] = "-" + arg
		}
	}
	path := standard
	for _, name := range names {
		path = cmp.Or(append(cmdline.FlagValues(args, name), path)...)
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(pid.link("cwd"), path)
	}
	return path
}
