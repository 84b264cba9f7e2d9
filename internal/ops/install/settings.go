package install

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	cidrsKey = "cluster_cidrs"
	dnsKey   = "cluster_dns"
)

// editSettings plans the agentvm block at the top of the settings file, where its keys are outside any TOML table. Keys that the
// operator has set elsewhere in the file take precedence. It returns the settings as they will be after the edit.
func (p *plan) editSettings(r Request) (node settings.Node, err error) {
	d, err := p.open(p.Config)
	if err != nil {
		return node, err
	}
	before, body, after, blockErr := d.cutBlock()
	_, syntaxErr := parseTOML(d.path, d.text)
	manual, manualErr := parseTOML(d.path, before+after)
	earlier, earlierErr := parseTOML(d.path, body)
	if err := cmp.Or(blockErr, syntaxErr, manualErr, earlierErr); err != nil {
		return node, err
	}
	managed := maps.Clone(earlier)
	if r.Settings != nil {
		if _, err := settings.Parse("the settings to install", r.Settings); err != nil {
			return node, err
		}
		managed, _ = parseTOML("", strings.TrimPrefix(string(r.Settings), byteOrderMark))
	}
	if r.ClusterCIDRs != nil {
		managed[cidrsKey] = asList(r.ClusterCIDRs)
	} else if managed[cidrsKey] == nil && manual[cidrsKey] == nil {
		if found := outermost(append(p.detectCIDRs(), r.MoreCIDRs...)); len(found) > 0 {
			managed[cidrsKey] = asList(found)
		} else if slices.ContainsFunc(distributions, p.hasDistribution) || p.findProgram("kubelet") != "" {
			p.note("the cluster's ranges were not found, so pods reach no Services by default: give them with --cluster-cidrs")
		}
	}
	if found := p.detectDNS(); len(found) > 0 && managed[dnsKey] == nil && manual[dnsKey] == nil {
		managed[dnsKey] = found
	}
	for _, key := range slices.Sorted(maps.Keys(managed)) {
		if value, set := manual[key]; set {
			if !reflect.DeepEqual(value, managed[key]) {
				p.note("%s has its own %s, which stays: remove that line to get %v", d.path, key, managed[key])
			}
			delete(managed, key)
		}
	}

	text := d.text
	if !reflect.DeepEqual(managed, earlier) {
		var lines bytes.Buffer
		if err := toml.NewEncoder(&lines).SetTablesInline(true).Encode(managed); err != nil {
			return node, err
		}
		text = before + after
		if len(managed) > 0 {
			text = d.block(lines.String()) + text
		}
		p.edit(forAgentvm, d.path, d, text, "set "+describe(managed))
	}
	// An error in the current file is preferred, because its line numbers match what the operator sees.
	if node, err = settings.Parse(d.path, []byte(text)); err != nil {
		if _, present := settings.Parse(d.path, []byte(d.text)); present != nil {
			err = present
		}
	}
	return node, err
}

func asList(ranges []netip.Prefix) []any {
	list := []any{}
	for _, r := range ranges {
		list = append(list, r.Masked().String())
	}
	return list
}

func describe(keys table) string {
	var each []string
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		each = append(each, fmt.Sprintf("%s = %v", key, keys[key]))
	}
	return cmp.Or(strings.Join(each, ", "), "no keys")
}

func removeSettings(d document) (string, error) {
	before, _, after, err := d.cutBlock()
	_, syntaxErr := parseTOML(d.path, d.text)
	return before + after, cmp.Or(err, syntaxErr)
}
