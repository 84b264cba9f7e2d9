package install

import (
	"fmt"
	"strings"
	"text/template/parse"
)

// k3s writes its containerd's configuration at each start, from the first of these templates that exists.
const (
	k3sDir        = "/var/lib/rancher/k3s/agent"
	k3sRendered   = k3sDir + "/etc/containerd/config.toml"
	k3sTemplateV3 = k3sDir + "/etc/containerd/config-v3.toml.tmpl"
	k3sTemplateV2 = k3sDir + "/etc/containerd/config.toml.tmpl"
	k3sBase       = "{{ template \"base\" . }}\n"
)

func (p *plan) hasK3s() bool { return p.exists(k3sDir) || p.findProgram("k3s") != "" }

func (p *plan) registerK3s() error {
	if !p.hasK3s() {
		return nil
	}
	rendered, err := p.loadContainerd(k3sRendered)
	if err != nil {
		return err
	}
	// Every k3s reads the older template, so that is also for one that has never started.
	path, plugin := k3sTemplateV2, criV2
	if p.exists(k3sTemplateV3) || !p.exists(k3sTemplateV2) && criPlugin(rendered[0].config) == criV3 {
		path, plugin = k3sTemplateV3, criV3
	}
	d, err := p.open(path)
	if err != nil {
		return err
	}
	if err := checkTemplate(d); err != nil {
		return err
	}
	if strings.Contains(d.text, "runtimes."+handler+"]") {
		return nil
	}
	// What was rendered from an earlier install's lines is nobody's own.
	for _, f := range rendered {
		if !strings.Contains(f.text, blockEnd) {
			if registered, err := p.checkHandler(f.path, runtimesOf(f.config, plugin)); registered || err != nil {
				return err
			}
		}
	}
	text := d.text
	if strings.TrimSpace(text) == "" {
		text = k3sBase
	}
	p.edit(forK3s, k3sRendered, d, d.appendBlock(text, runtimeHeader(plugin, handler)+handlerKeys), registering)
	p.markStale(forK3s)
	return nil
}

func checkTemplate(d document) error {
	tree := parse.New(d.path)
	tree.Mode = parse.SkipFuncCheck
	if _, err := tree.Parse(d.text, "", "", map[string]*parse.Tree{}); err != nil {
		return fmt.Errorf("%s", strings.TrimPrefix(err.Error(), "template: "))
	}
	return nil
}

func removeFromTemplate(d document) (string, error) {
	if err := checkTemplate(d); err != nil {
		return "", err
	}
	return d.dropBlock()
}
