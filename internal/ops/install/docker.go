package install

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/agentvm/agentvm/internal/sys/cmdline"
)

const (
	dockerConfig = "/etc/docker/daemon.json"
	oldestDocker = 23
)

func (p *plan) registerDocker(ctx context.Context, path string) error {
	dockerd := p.findProgram("dockerd")
	if path == "" && dockerd == "" && !p.exists(dockerConfig) {
		return nil
	}
	if p.live() && dockerd != "" {
		var major int
		output, _ := exec.CommandContext(ctx, dockerd, "--version").Output() // If the version is unknown, Docker is assumed to be new enough.
		if _, err := fmt.Sscanf(string(output), "Docker version %d.", &major); err == nil && major > 0 && major < oldestDocker {
			p.note("Docker %d is left alone: it cannot choose a shim, which Docker %d and later can", major, oldestDocker)
			return nil
		}
	}
	p.hasDaemon = true
	for _, daemon := range p.daemons("dockerd") {
		if len(cmdline.FlagValues(daemon.args(), "add-runtime")) > 0 {
			p.note("Docker is left alone, because it refuses runtimes both as a flag and in its file: use --runtime %s", runtimeType)
			return nil
		}
		if named := cmdline.FlagValues(daemon.args(), "config-file"); path == "" && len(named) > 0 && filepath.IsAbs(named[0]) {
			path = named[0]
		}
	}
	path, err := filepath.Abs(cmp.Or(path, dockerConfig))
	if err != nil {
		return err
	}
	d, err := p.open(path)
	if err != nil {
		return err
	}
	text, err := addDockerRuntime(d)
	if err == nil && text != d.text {
		p.edit(forDocker, path, d, text, registering)
		p.reloadDocker = true
	}
	return err
}

// daemonFile is a parsed daemon.json that preserves its whitespace.
type daemonFile struct {
	root hujson.Value
	top  *hujson.Object
	// runtimes is nil if the file has no runtimes, and entry is nil if agentvm is not among them.
	runtimes *hujson.Object
	entry    *hujson.Value
}

func parseDaemonFile(d document) (f daemonFile, err error) {
	text := []byte(d.text)
	if strings.TrimSpace(d.text) == "" {
		text = []byte(d.lines("{\n}\n"))
	}
	// hujson accepts comments and trailing commas but Docker does not, so the strict parser checks the file first.
	var values any
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, &values)); ok {
		return f, fmt.Errorf("%s, line %d: %w", d.path, 1+strings.Count(d.text[:max(syntax.Offset-1, 0)], "\n"), syntax)
	}
	if f.root, err = hujson.Parse(text); err != nil {
		return f, fmt.Errorf("%s: %w", d.path, err)
	}
	f.top, _ = f.root.Value.(*hujson.Object)
	if f.top == nil {
		return f, fmt.Errorf("%s must hold a JSON object", d.path)
	}
	if i := member(f.top, "runtimes"); i >= 0 && f.top.Members[i].Value.Value.Kind() != 'n' {
		f.runtimes, _ = f.top.Members[i].Value.Value.(*hujson.Object)
		if f.runtimes == nil {
			return f, fmt.Errorf("%s: \"runtimes\" must be an object", d.path)
		}
		if i := member(f.runtimes, handler); i >= 0 {
			f.entry = &f.runtimes.Members[i].Value
		}
	}
	return f, nil
}

// member returns the index of the last member with the given name, because the last duplicate wins, or -1.
func member(object *hujson.Object, name string) int {
	for i, m := range slices.Backward(object.Members) {
		if m.Name.Value.(hujson.Literal).String() == name {
			return i
		}
	}
	return -1
}

func stringAt(value *hujson.Value, pointer string) string {
	if found := value.Find(pointer); found != nil && found.Value.Kind() == '"' {
		return found.Value.(hujson.Literal).String()
	}
	return ""
}

func addDockerRuntime(d document) (string, error) {
	f, err := parseDaemonFile(d)
	if err != nil {
		return "", err
	}
	if f.entry != nil {
		if shim := stringAt(f.entry, "/runtimeType"); shim != runtimeType && filepath.Base(shim) != "containerd-shim-agentvm-v2" {
			return "", fmt.Errorf("%s has another runtime by the name %s: rename or remove it", d.path, handler)
		}
		return d.text, nil
	}
	// New members are indented like the file's first member, or not at all if the file is a single line.
	newline, indent := d.lines("\n"), "  "
	if len(f.top.Members) > 0 {
		space := string(f.top.Members[0].Name.BeforeExtra)
		indent = space[strings.LastIndex(space, "\n")+1:]
		if !strings.Contains(space, "\n") {
			newline, indent = "", ""
		}
	}
	set := func(object *hujson.Object, depth int, name string, value hujson.ValueTrimmed) {
		if i := member(object, name); i >= 0 {
			object.Members[i].Value.Value = value
			return
		}
		if len(object.Members) == 0 {
			object.AfterExtra = hujson.Extra(newline + strings.Repeat(indent, depth-1))
		}
		object.Members = append(object.Members, hujson.ObjectMember{
			Name:  hujson.Value{BeforeExtra: hujson.Extra(newline + strings.Repeat(indent, depth)), Value: hujson.String(name)},
			Value: hujson.Value{BeforeExtra: hujson.Extra(" "), Value: value},
		})
	}
	if f.runtimes == nil {
		f.runtimes = &hujson.Object{}
		set(f.top, 1, "runtimes", f.runtimes)
	}
	entry := &hujson.Object{}
	set(entry, 3, "runtimeType", hujson.String(runtimeType))
	set(f.runtimes, 2, handler, entry)
	return f.root.String(), nil
}

func removeDockerRuntime(d document) (string, error) {
	f, err := parseDaemonFile(d)
	if err != nil || f.entry == nil {
		return d.text, err
	}
	if stringAt(&f.root, "/default-runtime") == handler {
		return "", fmt.Errorf("%s makes %s the default runtime: change default-runtime first", d.path, handler)
	}
	remove := func(object *hujson.Object, name string) {
		i := member(object, name)
		object.Members = slices.Delete(object.Members, i, i+1)
		if len(object.Members) > 0 { // hujson prints a trailing comma if there is whitespace after the last value.
			object.Members[len(object.Members)-1].Value.AfterExtra = nil
		}
	}
	remove(f.runtimes, handler)
	if len(f.runtimes.Members) == 0 {
		remove(f.top, "runtimes")
	}
	return f.root.String(), nil
}
