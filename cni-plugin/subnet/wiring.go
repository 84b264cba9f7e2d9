package subnet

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
	"time"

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

// Wiring connects one sandbox to a subnet. It is the hook's argument, and is stored in the container's spec, so a later
// release may read it.
type Wiring struct {
	Version int          `json:"version"`
	ID      string       `json:"id"`
	Subnet  netip.Prefix `json:"subnet"`
	// CNIPath is the directory of the standard CNI plugins.
	CNIPath string `json:"cni_path"`
	// Policies are attached to the network namespace. The sandbox's own policy can only narrow them.
	Policies []string `json:"policies"`
	// Files are removed when the sandbox stops.
	Files []string `json:"files"`
}

// Hooks returns OCI hooks that run program, which is agentvm. The runtime runs them, so the network is taken down even if the
// process that created the sandbox has died.
func (w Wiring) Hooks(program string, timeout time.Duration) *specs.Hooks {
	w.Version = hookVersion
	argument, _ := json.Marshal(w) // Its types cannot fail.
	hook := []specs.Hook{{
		Path: program, Args: []string{"agentvm", HookCommand, string(argument)},
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}, Timeout: new(int(timeout.Seconds())),
	}}
	return &specs.Hooks{CreateRuntime: hook, Poststop: hook}
}

func readWiring(argument string) (w Wiring, err error) {
	err = stored.Decode("the hook's argument", []byte(argument), hookVersion, &w)
	return w, err
}

// Hook connects or disconnects a sandbox, depending on the OCI state that the runtime passes.
func Hook(ctx context.Context, argument string, state io.Reader) error {
	w, err := readWiring(argument)
	var container specs.State
	if err := errors.Join(err, json.NewDecoder(state).Decode(&container)); err != nil {
		return fmt.Errorf("only the runtime calls this, as a hook: %w", err)
	}
	switch {
	case container.Status == specs.StateStopped:
		return w.Down(ctx)
	case container.Pid <= 0:
		return errors.New("the container has no process")
	}
	return w.up(ctx, fmt.Sprintf("/proc/%d/ns/net", container.Pid))
}

func (w Wiring) cni() *libcni.CNIConfig { return libcni.NewCNIConfig([]string{w.CNIPath}, nil) }

// networkList uses ptp, so that there is no bridge on which sandboxes are neighbours.
func (w Wiring) networkList() (*libcni.NetworkConfigList, error) {
	type object = map[string]any
	plugins := []object{{
		"type": "ptp", "ipam": object{"type": "host-local", "subnet": w.Subnet, "routes": []object{{"dst": "0.0.0.0/0"}}},
	}}
	// Docker and other programs set iptables to drop forwarded packets, which the firewall plugin overrides.
	if _, err := exec.LookPath("iptables"); err == nil {
		plugins = append(plugins, object{"type": "firewall"})
	}
	list, err := json.Marshal(object{"cniVersion": "1.0.0", "name": networkName, "plugins": plugins})
	if err != nil {
		return nil, err
	}
	return libcni.NetworkConfFromBytes(list)
}

func (w Wiring) up(ctx context.Context, netns string) error {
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

// routeSubnet masquerades the subnet, and drops connections that are forwarded into it. All sandboxes share these rules, which
// are never removed. The ptp plugin's rules would leak for each sandbox, because it removes them only while the namespace exists.
func (w Wiring) routeSubnet() error {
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

// Down releases the sandbox's address and removes Files. It can be repeated. The link disappears with the namespace.
func (w Wiring) Down(ctx context.Context) (err error) {
	for _, path := range w.Files {
		err = errors.Join(err, os.RemoveAll(path))
	}
	list, listErr := w.networkList()
	if listErr != nil {
		return errors.Join(err, listErr)
	}
	return errors.Join(err, w.cni().DelNetworkList(ctx, list, &libcni.RuntimeConf{ContainerID: w.ID, IfName: linkName}))
}

// DownIfUp calls Down if the sandbox still has an address, as it does after a reboot, when the hook has not run.
func (w Wiring) DownIfUp(ctx context.Context) error {
	attached, err := w.cni().GetCachedAttachments(w.ID)
	if err != nil || !slices.ContainsFunc(attached, func(a *libcni.NetworkAttachment) bool { return a.Network == networkName }) {
		return err
	}
	return w.Down(ctx)
}
