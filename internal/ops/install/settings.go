package install

import (
	"bytes"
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

// editSettings puts our keys at the top of the node's file, where they are in no table. A key that the rest of the
// file has stays as it is there. It returns the settings as they will be.
func (p *plan) editSettings(r Request) (node settings.Node, err error) {
	d, err := p.open(p.Config)
	if err != nil {
		return node, err
	}
	before, body, after, err := d.cutBlock()
	if err != nil {
		return node, err
	}
	if _, err := parseTOML(d.path, d.text); err != nil {
		return node, err
	}
	own, err := parseTOML(d.path, before+after)
	if err != nil {
		return node, err
	}
	earlier, err := parseTOML(d.path, body)
	if err != nil {
		return node, err
	}
	ours := maps.Clone(earlier)
	if r.Settings != nil {
		if _, err := settings.Parse("the settings to install", r.Settings); err != nil {
			return node, err
		}
		ours, _ = parseTOML("", strings.TrimPrefix(string(r.Settings), byteOrderMark))
	}
	if r.ClusterCIDRs != nil {
		ours[cidrsKey] = asList(r.ClusterCIDRs)
	} else if ours[cidrsKey] == nil && own[cidrsKey] == nil {
		if found := tidy(append(p.detectCIDRs(), r.MoreCIDRs...)); len(found) > 0 {
			ours[cidrsKey] = asList(found)
		} else if slices.ContainsFunc(distributions, p.hasDistribution) || p.findProgram("kubelet") != "" {
			p.note("the cluster's ranges were not found, so pods reach no Services by default: give them with --cluster-cidrs")
		}
	}
	if found := p.detectDNS(); len(found) > 0 && ours[dnsKey] == nil && own[dnsKey] == nil {
		ours[dnsKey] = found
	}
	for _, key := range slices.Sorted(maps.Keys(ours)) {
		if value, set := own[key]; set {
			if !reflect.DeepEqual(value, ours[key]) {
				p.note("%s has its own %s, which stays: remove that line to get %v", d.path, key, ours[key])
			}
			delete(ours, key)
		}
	}

	text := d.text
	if !reflect.DeepEqual(ours, earlier) {
		var lines bytes.Buffer
		if err := toml.NewEncoder(&lines).SetTablesInline(true).Encode(ours); err != nil {
			return node, err
		}
		if text = before + after; len(ours) > 0 {
			text = d.block(lines.String()) + text
		}
		p.edit(forAgentvm, d.path, d, text, "set "+describe(ours))
	}
	// Its errors are in the lines that are there now, and so have their numbers.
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
	if len(keys) == 0 {
		return "no keys"
	}
	var each []string
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		each = append(each, fmt.Sprintf("%s = %v", key, keys[key]))
	}
	return strings.Join(each, ", ")
}

func removeSettings(d document) (string, error) {
	before, _, after, err := d.cutBlock()
	if err == nil {
		_, err = parseTOML(d.path, d.text)
	}
	return before + after, err
}
