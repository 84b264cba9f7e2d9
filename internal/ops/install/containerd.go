package install

import (
	"cmp"
	"fmt"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
)

// The name of CRI's plugin, in each version of containerd's configuration.
const (
	criV1 = "cri"
	criV2 = "io.containerd.grpc.v1.cri"
	criV3 = "io.containerd.cri.v1.runtime"
)

const (
	containerdConfig = "/etc/containerd/config.toml"
	versionLine      = "version = 2\n"
	registering      = "register the runtime"
	handlerKeys      = `  runtime_type = "` + runtimeType + `"
  pod_annotations = ["io.agentvm.*"]
  container_annotations = ["io.agentvm.*"]
  privileged_without_host_devices = true
`
)

var criPlugins = []string{criV3, criV2, criV1}

func runtimeHeader(plugin, name string) string {
	return fmt.Sprintf("[plugins.%q.containerd.runtimes.%s]\n", plugin, name)
}

func runcTable(plugin string) string {
	return runtimeHeader(plugin, "runc") + "  runtime_type = \"io.containerd.runc.v2\"\n"
}

func runtimesOf(config table, plugin string) table {
	return dig(config, "plugins", plugin, "containerd", "runtimes")
}

type configFile struct {
	document
	config table
}

// loadContainerd returns a configuration and all that it imports, in the order in which containerd merges them.
func (p *plan) loadContainerd(main string) (files []configFile, err error) {
	for pending := []string{main}; len(pending) > 0; pending = pending[1:] {
		path := pending[0]
		if slices.ContainsFunc(files, func(f configFile) bool { return f.path == path }) {
			continue
		}
		var f configFile
		if f.document, err = p.open(path); err == nil {
			f.config, err = parseTOML(path, f.text)
		}
		if err != nil {
			return nil, err
		}
		files = append(files, f)
		imports, _ := f.config["imports"].([]any)
		for _, entry := range imports {
			pattern := fmt.Sprint(entry)
			if !filepath.IsAbs(pattern) {
				pattern = filepath.Join(filepath.Dir(path), pattern)
			}
			pending = append(pending, p.glob(pattern)...)
		}
	}
	return files, nil
}

// criPlugin returns the plugin name under which a configuration holds, or would hold, its CRI settings.
func criPlugin(config table) string {
	switch version, _ := config["version"].(int64); {
	case version >= 3:
		return criV3
	case version == 2 || len(config) == 0:
		return criV2
	}
	// In a version 1 file, containerd 2 also accepts the newer names, but keeps only one table if two names are present.
	for _, plugin := range criPlugins {
		if dig(config, "plugins", plugin) != nil {
			return plugin
		}
	}
	return criV1
}

// registerContainerd appends the handler to an existing file. A separate file would not work, because in containerd 1.7 an
// import replaces all settings of each plugin that it names. For the same reason, the last file that names CRI gets the handler.
func (p *plan) registerContainerd(main string) error {
	if main == "" && !p.exists(containerdConfig) && p.findProgram("containerd") == "" {
		return nil
	}
	p.hasDaemon = true
	main, err := filepath.Abs(cmp.Or(main, containerdConfig))
	if err != nil {
		return err
	}
	files, err := p.loadContainerd(main)
	if err != nil {
		return err
	}
	plugin, target := criPlugin(files[0].config), files[0]
	for _, f := range files {
		if dig(f.config, "plugins", plugin) != nil {
			target = f
		}
	}
	if registered, err := p.checkHandler(target.path, runtimesOf(target.config, plugin)); registered || err != nil {
		return err
	}
	// An imported file may already define the handler, under another plugin name or in a table that the target file replaces.
	for _, f := range files {
		if _, body, _, _ := f.cutBlock(); body == "" && runtimesOf(f.config, criPlugin(f.config))[handler] != nil {
			_, err := p.checkHandler(f.path, runtimesOf(f.config, criPlugin(f.config)))
			return err
		}
	}
	text, err := addHandler(target.document, plugin, target.path == main)
	if err != nil {
		return err
	}
	p.edit(forContainerd, main, target.document, text, registering)
	if !disablesCRI(files) {
		p.markStale(forContainerd)
	}
	return nil
}

func disablesCRI(files []configFile) bool {
	return slices.ContainsFunc(files, func(f configFile) bool {
		disabled, _ := f.config["disabled_plugins"].([]any)
		return slices.ContainsFunc(criPlugins, func(plugin string) bool { return slices.Contains(disabled, any(plugin)) })
	})
}

// checkHandler reports whether runtimes contains the handler. It leaves an existing handler unchanged, and notes missing keys.
func (p *plan) checkHandler(path string, runtimes table) (registered bool, err error) {
	have := dig(runtimes, handler)
	if have == nil {
		return false, nil
	}
	if have["runtime_type"] != runtimeType {
		return true, fmt.Errorf("%s has another runtime by the name %s: rename or remove it", path, handler)
	}
	for line := range strings.Lines(handlerKeys) {
		wanted, _ := parseTOML("", line)
		for key, value := range wanted {
			if !covers(have[key], value) {
				p.note("the runtime %s in %s lacks: %s", handler, path, strings.TrimSpace(line))
			}
		}
	}
	return true, nil
}

// covers reports whether have contains every key, element and value of want.
func covers(have, want any) bool {
	switch want := want.(type) {
	case table:
		have, ok := have.(table)
		for key, value := range want {
			ok = ok && covers(have[key], value)
		}
		return ok || len(want) == 0
	case []any:
		have, _ := have.([]any)
		return !slices.ContainsFunc(want, func(w any) bool {
			return !slices.ContainsFunc(have, func(h any) bool { return reflect.DeepEqual(h, w) })
		})
	}
	return reflect.DeepEqual(have, want)
}

func addHandler(d document, plugin string, isMain bool) (string, error) {
	// If the file already has an agentvm block, that block was written for another version of the format.
	text, removeErr := removeHandler(d)
	existing, err := parseTOML(d.path, text)
	if err := cmp.Or(removeErr, err); err != nil {
		return "", err
	}
	body := ""
	if isMain && len(existing) == 0 {
		body = versionLine
	}
	// In containerd 1.7 a runtimes table replaces the built-in table, and CRI does not start without its default runtime, runc.
	if plugin != criV3 && len(runtimesOf(existing, plugin)) == 0 {
		body += runcTable(plugin)
	}
	body += runtimeHeader(plugin, handler) + handlerKeys
	text = d.appendBlock(text, body)
	if config, err := parseTOML(d.path, text); err != nil || !covers(config, existing) {
		return "", fmt.Errorf("%s has CRI's settings in a form that cannot be added to, such as an inline table: add these yourself\n%s",
			d.path, strings.TrimSpace(body))
	}
	return text, nil
}

// removeHandler removes the agentvm block, but keeps its version line and runc table if newer settings depend on them.
func removeHandler(d document) (string, error) {
	before, body, after, err := d.cutBlock()
	if err != nil || body == "" {
		return d.text, err
	}
	all, err := parseTOML(d.path, d.text)
	if err != nil {
		return "", err
	}
	ours, _ := parseTOML(d.path, body)
	rest, _ := parseTOML(d.path, before+after)
	kept := ""
	if ours["version"] != nil && len(rest) > 0 {
		kept = fmt.Sprintln("version =", ours["version"])
	}
	for _, plugin := range criPlugins {
		if runtimesOf(ours, plugin)["runc"] != nil && len(runtimesOf(rest, plugin)) > 0 {
			kept += runcTable(plugin)
		}
	}
	text := before + d.lines(kept) + after
	if kept == "" {
		text, _ = d.dropBlock()
	}
	if left, err := parseTOML(d.path, text); err != nil || !covers(all, left) {
		return "", fmt.Errorf("%s has a setting after %q that belongs to a table before it: move or remove that setting", d.path, blockEnd)
	}
	return text, nil
}

// checkNotDefault fails if agentvm is the default runtime, because CRI would not start after an uninstall.
func checkNotDefault(files []configFile) error {
	for _, f := range files {
		for _, plugin := range criPlugins {
			if dig(f.config, "plugins", plugin, "containerd")["default_runtime_name"] == handler {
				return fmt.Errorf("%s makes %s the default runtime: change default_runtime_name first", f.path, handler)
			}
		}
	}
	return nil
}
