package install

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// units holds the systemd unit to restart for each daemon that cannot reload. Running containers survive these restarts.
var units = map[string]string{forContainerd: "containerd.service", forK3s: "k3s*.service", forRKE2: "rke2-*.service"}

func restartCommand(daemon string) string { return "systemctl try-restart '" + units[daemon] + "'" }

// process is a PID. Its methods return "" for anything in /proc that cannot be read.
type process int

func processes() (others []process) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != os.Getpid() {
			others = append(others, process(pid))
		}
	}
	return others
}

func (pid process) read(name string) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(content)
}

func (pid process) link(name string) string {
	target, _ := os.Readlink(fmt.Sprintf("/proc/%d/%s", pid, name))
	return target
}

func (pid process) args() []string { return strings.Split(pid.read("cmdline"), "\x00") }

// daemons finds the processes with the given name that run as root and outside any container.
func (p *plan) daemons(name string) []process {
	if !p.live() {
		return nil
	}
	const longestName = 15
	namespace := process(os.Getpid()).link("ns/pid")
	return slices.DeleteFunc(processes(), func(pid process) bool {
		return pid.read("comm") != name[:min(len(name), longestName)]+"\n" || pid.link("ns/pid") != namespace ||
			!strings.Contains(pid.read("status"), "\nUid:\t0\t0\t")
	})
}

// owner returns the daemon that a containerd process belongs to: k3s, RKE2, Docker, or containerd itself.
func (pid process) owner() string {
	for _, k := range distributions {
		if strings.Contains(pid.link("exe"), "/"+k.program) {
			return k.name
		}
	}
	if strings.Contains(pid.read("cmdline"), "/docker/containerd/") {
		return forDocker
	}
	return forContainerd
}

// instanceOf identifies the running containerd processes of a daemon by PID and start time, so that a restart can be detected.
func (p *plan) instanceOf(daemon string) string {
	const startTime = 21
	var runs []string
	for _, pid := range p.daemons("containerd") {
		if stat := strings.Fields(pid.read("stat")); pid.owner() == daemon && len(stat) > startTime {
			runs = append(runs, stat[0]+"@"+stat[startTime])
		}
	}
	return strings.Join(runs, " ")
}

// markStale records that a daemon runs with an outdated configuration. Each install then asks for a restart until it happens.
func (p *plan) markStale(daemon string) {
	if run := p.instanceOf(daemon); run != "" {
		p.receipt.Stale[daemon] = run
	}
}

func (p *plan) isStale(daemon string) bool {
	run, marked := p.receipt.Stale[daemon]
	return marked && run == p.instanceOf(daemon)
}

func (p *plan) reloadDaemons(ctx context.Context) (err error) {
	if p.reloadDocker {
		for _, pid := range p.daemons("dockerd") {
			err = errors.Join(err, p.do(step{"reload Docker", func() error { return unix.Kill(int(pid), unix.SIGHUP) }}))
		}
	}
	for _, daemon := range slices.Sorted(maps.Keys(units)) {
		switch {
		case !p.isStale(daemon):
		case p.Restart:
			err = errors.Join(err, p.do(step{"restart " + daemon, func() error { return p.restart(ctx, daemon) }}))
		default:
			p.printf("note: Kubernetes sees the change once %s has restarted, which containers outlast: %s", daemon, restartCommand(daemon))
		}
	}
	return err
}

func (p *plan) restart(ctx context.Context, daemon string) error {
	if output, err := exec.CommandContext(ctx, "systemctl", "try-restart", units[daemon]).CombinedOutput(); err != nil {
		return fmt.Errorf("restart %s: %w: %s", daemon, err, strings.TrimSpace(string(output)))
	}
	if p.isStale(daemon) {
		return fmt.Errorf("systemd does not run %s as %s: restart it yourself", daemon, units[daemon])
	}
	return nil
}
