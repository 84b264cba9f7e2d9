// Package plugin is agentvm-egress, a chained CNI plugin. It installs the default-deny rules in a container's network
// namespace, and records the policies of the network and the pod there for the shim.
package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	cniversion "github.com/containernetworking/cni/pkg/version"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/suggest"
	"github.com/agentvm/agentvm/internal/sys/version"
)

// errPluginNotAvailable is the specification's code for a STATUS that fails.
const errPluginNotAvailable = 50

// Main runs the CNI command in the environment, and exits. GC needs no handler: all that ADD creates ends with its namespace.
func Main() {
	skel.PluginMainFuncs(skel.CNIFuncs{Add: add, Del: del, Check: check, Status: status},
		cniversion.PluginSupports("0.4.0", "1.0.0", "1.1.0"), "agentvm-egress "+version.Version)
}

type config struct {
	types.PluginConf
	// Policy names the network's policy.
	Policy string `json:"policy"`
	// ConfigPath is the node's settings file, if it is not at the default path.
	ConfigPath    string `json:"configPath"`
	RuntimeConfig struct {
		Annotations map[string]string `json:"io.kubernetes.cri.pod-annotations"`
	} `json:"runtimeConfig"`
}

var knownKeys = []string{"policy", "configPath", "runtimeConfig", "cniVersion", "cniVersions", "name", "type", "capabilities", "ipam", "dns", "prevResult", "args"}

// parse reads the plugin's configuration. It refuses unknown keys, because a misspelt "policy" would mean no policy.
func parse(args *skel.CmdArgs) (c config, err error) {
	var keys map[string]json.RawMessage
	if err := errors.Join(json.Unmarshal(args.StdinData, &c), json.Unmarshal(args.StdinData, &keys)); err != nil {
		return c, types.NewError(types.ErrDecodingFailure, "agentvm-egress cannot read its configuration", err.Error())
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if !slices.Contains(knownKeys, key) && !strings.HasPrefix(key, "cni.dev/") {
			return c, invalid(fmt.Errorf("unknown key %q; the nearest is %q", key, suggest.Nearest(key, knownKeys)))
		}
	}
	return c, cniversion.ParsePrevResult(&c.PluginConf)
}

func invalid(err error) error {
	return types.NewError(types.ErrInvalidNetworkConfig, "agentvm-egress: "+err.Error(), "")
}

// attachment returns the record to store, after checking that the policies exist and that the pod may select them.
func (c config) attachment(cniArgs string) (a rules.Attachment, err error) {
	var namespace string
	for pair := range strings.SplitSeq(cniArgs, ";") {
		if value, ok := strings.CutPrefix(pair, "K8S_POD_NAMESPACE="); ok {
			namespace = value
		}
	}
	a.Network = c.Policy
	if err := settings.CheckAnnotations(c.RuntimeConfig.Annotations); err != nil {
		return a, err
	}
	if a.Pod, err = policy.Choose(c.RuntimeConfig.Annotations, namespace); err != nil {
		return a, err
	}
	node, err := settings.Load(c.ConfigPath)
	if err == nil {
		_, _, err = policy.NewLibrary(node).Resolve(policy.Request{Networks: []string{a.Network}, Choices: []policy.Choice{a.Pod}})
	}
	return a, err
}

// prepare parses and validates the input of ADD and CHECK.
func prepare(args *skel.CmdArgs) (c config, a rules.Attachment, err error) {
	if c, err = parse(args); err != nil {
		return c, a, err
	}
	if c.PrevResult == nil {
		return c, a, invalid(errors.New("it must come after a plugin that makes the link, such as bridge or ptp"))
	}
	if a, err = c.attachment(args.Args); err != nil {
		return c, a, invalid(err)
	}
	return c, a, nil
}

func inNetns(path string, fn func() error) error {
	netns, err := network.Open(path, nil)
	if err != nil {
		return err
	}
	return errors.Join(netns.Do(fn), netns.Close())
}

func add(args *skel.CmdArgs) error {
	c, a, err := prepare(args)
	if err != nil {
		return err
	}
	if err := inNetns(args.Netns, func() error { return rules.Attach(rules.Key(c.Name, args.IfName), a) }); err != nil {
		return err
	}
	return types.PrintResult(c.PrevResult, c.CNIVersion)
}

func check(args *skel.CmdArgs) error {
	c, want, err := prepare(args)
	if err != nil {
		return err
	}
	return inNetns(args.Netns, func() error {
		all, err := rules.Attachments()
		got, recorded := all[rules.Key(c.Name, args.IfName)]
		want.Version = got.Version
		if err == nil && (!recorded || !reflect.DeepEqual(got, want)) {
			err = errors.New("the namespace has no record of this network with this policy")
		}
		return errors.Join(err, rules.Check())
	})
}

// del succeeds even if the policies or the namespace are gone, or the rest of the configuration is invalid.
func del(args *skel.CmdArgs) error {
	var c struct{ Name string }
	if err := json.Unmarshal(args.StdinData, &c); err != nil || args.Netns == "" {
		return err
	}
	err := inNetns(args.Netns, func() error { return rules.Detach(rules.Key(c.Name, args.IfName)) })
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, network.ErrNotNamespace) {
		return nil
	}
	return err
}

func status(args *skel.CmdArgs) error {
	c, err := parse(args)
	if err == nil {
		_, err = c.attachment("")
	}
	if err != nil {
		return types.NewError(errPluginNotAvailable, "agentvm-egress cannot add containers: "+err.Error(), "")
	}
	return nil
}
