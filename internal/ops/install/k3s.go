package install

import (
	"cmp"
	"errors"
	"strings"
	"text/template/parse"
)

// distribution is k3s or RKE2. Each bundles a containerd, and regenerates its configuration at every start from a template:
// the version 3 template if that exists, and otherwise the version 2 template.
type distribution struct{ name, program string }

var (
	k3s           = distribution{forK3s, "k3s"}
	rke2          = distribution{forRKE2, "rke2"}
	distributions = []distribution{k3s, rke2}
)

const k3sBase = "{{ template \"base\" . }}\n"

func (k distribution) dir() string        { return "/var/lib/rancher/" + k.program + "/agent" }
func (k distribution) rendered() string   { return k.dir() + "/etc/containerd/config.toml" }
func (k distribution) templateV3() string { return k.dir() + "/etc/containerd/config-v3.toml.tmpl" }
func (k distribution) templateV2() string { return k.dir() + "/etc/containerd/config.toml.tmpl" }

func (p *plan) hasDistribution(k distribution) bool {
	return p.exists(k.dir()) || p.findProgram(k.program) != ""
}

func (p *plan) registerDistribution(k distribution) error {
	if !p.hasDistribution(k) {
		return nil
	}
	p.hasDaemon = true
	rendered, err := p.loadContainerd(k.rendered())
	if err != nil {
		return err
	}
	// Every release reads the version 2 template, so that is also the choice for a distribution that has never started.
	path, plugin := k.templateV2(), criV2
	if p.exists(k.templateV3()) || !p.exists(k.templateV2()) && criPlugin(rendered[0].config) == criV3 {
		path, plugin = k.templateV3(), criV3
	}
	d, err := p.open(path)
	if err := cmp.Or(err, checkTemplate(d)); err != nil {
		return err
	}
	if strings.Contains(d.text, "runtimes."+handler+"]") {
		return nil
	}
	// A handler that was rendered from an earlier install's block was not written by the operator, so it does not count.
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
	p.edit(k.name, k.rendered(), d, d.appendBlock(text, runtimeHeader(plugin, handler)+handlerKeys), registering)
	p.markStale(k.name)
	return nil
}

func checkTemplate(d document) error {
	tree := parse.New(d.path)
	tree.Mode = parse.SkipFuncCheck
	if _, err := tree.Parse(d.text, "", "", map[string]*parse.Tree{}); err != nil {
		return errors.New(strings.TrimPrefix(err.Error(), "template: "))
	}
	return nil
}

func removeFromTemplate(d document) (string, error) {
	text, err := d.dropBlock()
	return text, cmp.Or(checkTemplate(d), err)
}
