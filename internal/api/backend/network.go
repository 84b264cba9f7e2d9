package backend

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"

	"github.com/containernetworking/cni/libcni"
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/host/nft"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// HookCommand is the subcommand of agentvm that must call Hook.
const HookCommand = "sandbox-hook"

const (
	networkName = "agentvm-api"
	linkName    = "eth0"
	hookVersion = 1
)

// wiring is the hook's argument. It stays in the container's spec, so a later release may read it.
type wiring struct {
	Version  int          `json:"version"`
	ID       string       `json:"id"`
	Subnet   netip.Prefix `json:"subnet"`
	CNIPath  string       `json:"cni_path"`
	Policies []string     `json:"policies"`
	// Files go when the task ends.
	Files []string `json:"files"`
}

func (s *service) wiring(id string) wiring {
	return wiring{Version: hookVersion, ID: id, Subnet: s.subnet, CNIPath: s.CNIPath, Files: []string{s.policyFile(id)}}
}

// hooks have the runtime set up the network, and take it down even if no server runs by then.
func (s *service) hooks(b *box) *specs.Hooks {
	w := s.wiring(b.ID)
	w.Policies = b.Network.operatorPolicies()
	argument, _ := json.Marshal(w) // Its types cannot fail.
	hook := []specs.Hook{{
		Path: s.Program, Args: []string{"agentvm", HookCommand, string(argument)},
		Env: []string{defaultPath}, Timeout: new(int(s.node.Deadline(callDeadline).Seconds())),
	}}
	return &specs.Hooks{CreateRuntime: hook, Poststop: hook}
}

func readWiring(argument string) (w wiring, err error) {
	err = stored.Decode("the hook's argument", []byte(argument), hookVersion, &w)
	return w, err
}

// Hook is a sandbox's OCI hook. state is the container's, from the runtime.
func Hook(ctx context.Context, argument string, state io.Reader) error {
	w, err := readWiring(argument)
	var container specs.State
	if err := errors.Join(err, json.NewDecoder(state).Decode(&container)); err != nil {
		return fmt.Errorf("only the runtime calls this, as a hook: %w", err)
	}
	switch {
	case container.Status == specs.StateStopped:
		return w.down(ctx)
	case container.Pid <= 0:
		return errors.New("the container has no process")
	}
	return w.up(ctx, fmt.Sprintf("/proc/%d/ns/net", container.Pid))
}

func (w wiring) cni() *libcni.CNIConfig { return libcni.NewCNIConfig([]string{w.CNIPath}, nil) }

// networkList uses ptp, so that there is no bridge on which sandboxes are neighbours.
func (w wiring) networkList() (*libcni.NetworkConfigList, error) {
	type object = map[string]any
	plugins := []object{{
		"type": "ptp", "ipam": object{"type": "host-local", "subnet": w.Subnet, "routes": []object{{"dst": "0.0.0.0/0"}}},
	}}
	// Docker, for one, has iptables drop what is forwarded.
	if _, err := exec.LookPath("iptables"); err == nil {
		plugins = append(plugins, object{"type": "firewall"})
	}
	list, err := json.Marshal(object{"cniVersion": "1.0.0", "name": networkName, "plugins": plugins})
	if err != nil {
		return nil, err
	}
	return libcni.NetworkConfFromBytes(list)
}

func (w wiring) up(ctx context.Context, netns string) error {
	inside, err := network.Open(netns, nil)
	if err != nil {
		return err
	}
	if err := errors.Join(inside.Do(func() (err error) {
		for i, name := range w.Policies {
			err = errors.Join(err, rules.Attach(rules.Key(networkName, strconv.Itoa(i)), rules.Attachment{Network: name}))
		}
		return err
	}), inside.Close(), w.routeSubnet()); err != nil {
		return err
	}
	list, err := w.networkList()
	if err == nil {
		_, err = w.cni().AddNetworkList(ctx, list, &libcni.RuntimeConf{ContainerID: w.ID, NetNS: netns, IfName: linkName})
	}
	return err
}

// routeSubnet masquerades the subnet, and lets no connection be forwarded into it. These rules stay. ptp's own would be
// left behind for each sandbox, because it removes them only while the namespace is there.
func (w wiring) routeSubnet() error {
	inSubnet := func(field nft.AddressField) nft.Part {
		return append(nft.LoadAddress(unix.NFPROTO_IPV4, field),
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: net.CIDRMask(w.Subnet.Bits(), 32), Xor: make([]byte, 4)},
			&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: w.Subnet.Addr().AsSlice()})
	}
	return nft.With(fmt.Sprintf("%s-%s-%d", networkName, w.Subnet.Addr(), w.Subnet.Bits()), func(t nft.Table) error {
		t.Conn.AddTable(t.Table)
		t.Hook("out", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, nftables.ChainPriorityNATSource)(
			inSubnet(nft.Source), nft.Part{&expr.Masq{}})
		t.Hook("in", nftables.ChainTypeFilter, nftables.ChainHookForward, nftables.ChainPriorityFilter)(
			inSubnet(nft.Destination), nft.Connection(expr.CtKeySTATE, expr.CtStateBitNEW, true), nft.Verdict(expr.VerdictDrop))
		if err := t.Conn.Flush(); err != nil {
			return fmt.Errorf("masquerade %s: %w", w.Subnet, err)
		}
		return nil
	})
}

// down can be repeated. The link goes with the namespace.
func (w wiring) down(ctx context.Context) (err error) {
	for _, path := range w.Files {
		err = errors.Join(err, os.RemoveAll(path))
	}
	list, listErr := w.networkList()
	if listErr != nil {
		return errors.Join(err, listErr)
	}
	return errors.Join(err, w.cni().DelNetworkList(ctx, list, &libcni.RuntimeConf{ContainerID: w.ID, IfName: linkName}))
}

// downIfUp is for a sandbox whose hook has not run, as after a reboot.
func (w wiring) downIfUp(ctx context.Context) error {
	attached, err := w.cni().GetCachedAttachments(w.ID)
	if err != nil || !slices.ContainsFunc(attached, func(a *libcni.NetworkAttachment) bool { return a.Network == networkName }) {
		return err
	}
	return w.down(ctx)
}
