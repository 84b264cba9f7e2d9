// Package enforcer is the privileged half of a sandbox's egress control, which runs in the shim. It holds the policy in
// force, judges each new connection, keeps the audit log, reads secrets, and runs the gateway.
//
// It parses nothing from a guest but IP and TCP/UDP headers.
//
// Call New and Prepare first, Provide before each container is created, Guard before the tap comes up, and Close after the VM
// ends. Enforcer.mu is taken before any other lock in this package.
package enforcer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/singleflight"
	"golang.org/x/time/rate"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

// Host is what an Enforcer needs from its sandbox.
type Host struct {
	Network *network.Namespace
	// Dir is a directory for the enforcer's files. The sandbox removes it.
	Dir string
	// Gateway is the gateway's executable. Launch starts it in the sandbox's cgroup and namespace, and it drops to UID.
	Gateway string
	UID     int
	Launch  func(*exec.Cmd) error
	// Protect replaces the sets of protected and of hidden paths.
	Protect func(protect, hide []string) error
	// Changed is called with the names of the chosen policies whenever they change.
	Changed func(policy string)
	// Override is the policy that the operator set during an earlier run, if it still applies. KeepOverride, which may be nil,
	// stores each new override.
	Override     string
	KeepOverride func(policy string) error
	// Fail ends the sandbox, because its egress can no longer be controlled.
	Fail func(error)
}

// queueLength is how many new connections may wait for a verdict.
const queueLength = 4096

var errStopped = errors.New("the container has stopped")

// Enforcer applies one sandbox's egress policy: it judges each new connection and supervises the gateway.
type Enforcer struct {
	node     settings.Node
	log      *audit.Log
	names    names
	rechecks singleflight.Group
	repeats  repeats
	secrets  secrets
	closed   atomic.Bool

	// mu guards the fields below. It is held through each verdict and each policy change, so no connection slips between them.
	mu             sync.Mutex
	host           Host
	library        *policy.Library
	choice         policy.Choice
	override       string
	stack          policy.Stack
	answeredUnder  policy.Stack // the stack under which the known names were resolved
	chosen         string
	roots          []byte
	addresses      []netip.Addr
	placeholders   map[string]string // by credential ID; kept for the sandbox's whole life
	inUse          map[string]string // the placeholders of the current policy's credentials
	trusted        bool              // whether the guest trusts the gateway's CA
	inherited      []byte            // the CA from the template or checkpoint, if any
	resolvConf     string
	resolvText     []byte // the content of resolvConf when last read
	resolvers      resolvers
	nodeChanges    *network.Watcher
	nodeReadFailed bool
	newFlows       *rate.Limiter
	flows          *flows
	gateway        *gateway
	stopCapture    func() error
	queue          *queue
	hold           *hold
}

// New validates a container's choice of policy. It acquires no resources.
func New(node settings.Node, identity audit.Identity, choice policy.Choice) (*Enforcer, error) {
	e := &Enforcer{node: node, log: audit.New(node, identity), library: policy.NewLibrary(node), choice: choice, placeholders: map[string]string{}}
	_, _, err := e.library.Resolve(policy.Request{Choices: []policy.Choice{choice}})
	return e, err
}

// Prepare resolves the policy and applies its file rules. resolvConf is the host file that the sandbox mounts at
// /etc/resolv.conf, if any. Prepare returns a copy to mount instead: the gateway trusts the resolvers in the original, so the
// guest must not be able to edit it.
func (e *Enforcer) Prepare(host Host, resolvConf string) (guestResolvConf string, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.host, e.resolvConf, e.override = host, resolvConf, host.Override
	if _, err := os.Stat(host.Gateway); err != nil {
		return "", fmt.Errorf("the egress gateway is not installed: %w", err)
	}
	if err := e.findResolvers(); err != nil {
		return "", err
	}
	if _, err := e.apply(e.library, e.override, e.attachments); err != nil {
		return "", err
	}
	if e.trusted {
		if err := e.startGateway(true); err != nil {
			return "", err
		}
	}
	if e.inherited != nil {
		if _, err := call(context.Background(), e.gateway, "take over the saved CA", protocol.ImportAuthority, e.inherited); err != nil {
			return "", err
		}
	}
	return filepath.Join(host.Dir, resolvConfCopy), nil
}

// write creates a file in Host.Dir that every user in the container can read, whatever the shim's umask.
func (e *Enforcer) write(name string, content []byte) (string, error) {
	path := filepath.Join(e.host.Dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o644)); err != nil {
		return "", err
	}
	return path, os.Chmod(path, 0o644)
}

// Record adds a record to the sandbox's audit log. The answers of an allowed lookup also become known names.
func (e *Enforcer) Record(r audit.Record) {
	if r.Event == audit.Lookup && r.Verdict == audit.Allow {
		e.names.learn(r.Target, r.Answers)
	}
	// Clients ask for A and AAAA records together, which is logged as one denial.
	if r.Event != audit.Lookup || r.Verdict == audit.Allow || !e.repeats.seen(r.Target+" "+r.Protocol+" "+strings.Replace(r.Detail, "AAAA", "A", 1)) {
		e.log.Add(r)
	}
}

// attachments is rules.Attachments for a caller whose thread is not in the sandbox's namespace.
func (e *Enforcer) attachments() (found map[string]rules.Attachment, err error) {
	err = e.host.Network.Do(func() error {
		found, err = rules.Attachments()
		return err
	})
	return found, err
}

// apply resolves the container's choice of policy together with the CNI plugin's attachments, and puts the result in force
// for files and new connections. It returns warnings for the operator. If it fails, the previous policy stays in force.
func (e *Enforcer) apply(library *policy.Library, override string, read func() (map[string]rules.Attachment, error)) (notes []string, err error) {
	attachments, err := read()
	if err != nil {
		return nil, err
	}
	request := policy.Request{Choices: []policy.Choice{e.choice}, Override: override}
	for _, key := range slices.Sorted(maps.Keys(attachments)) {
		request.Networks = append(request.Networks, attachments[key].Network)
		request.Choices = append(request.Choices, attachments[key].Pod)
	}
	layers, chosen, err := library.Resolve(request)
	if err != nil {
		return nil, err
	}
	stack := policy.Stack{Layers: layers, Imposed: library.Imposed(request), Place: e.stack.Place}
	credentials, err := Available(stack.Credentials())
	if err != nil {
		return nil, err
	}
	roots, err := ReadRoots(stack.Trust())
	if err != nil {
		return nil, err
	}
	first, protect, hide := e.stack.Layers == nil, stack.Protect(), stack.Hide()
	if first || !slices.Equal(protect, e.stack.Protect()) || !slices.Equal(hide, e.stack.Hide()) {
		if err := e.host.Protect(protect, hide); err != nil {
			return nil, fmt.Errorf("protect paths: %w", err)
		}
	}
	if first { // A container's trust stores are fixed when it is created.
		e.trusted = len(credentials) > 0 || e.inherited != nil
	}
	e.stack, e.roots, e.inUse, e.newFlows = stack, roots, map[string]string{}, nil
	if note := e.chooseResolvers(); note != "" {
		notes = append(notes, note)
	}
	if perSecond := e.stack.Limits().ConnectionsPerSecond; perSecond > 0 {
		e.newFlows = rate.NewLimiter(rate.Limit(perSecond), max(int(perSecond), 1))
	}
	for _, c := range credentials {
		switch known := e.placeholders[c.ID()] != ""; {
		case !e.trusted:
			notes = append(notes, fmt.Sprintf("the credential %s is not in use: the container was created without any, so it does not trust the gateway", c.ID()))
			continue
		case !known:
			notes = append(notes, fmt.Sprintf("only processes that exec starts from now on get the credential %s", c.ID()))
			e.placeholders[c.ID()] = newPlaceholder(c)
		}
		e.inUse[c.ID()] = e.placeholders[c.ID()]
	}
	e.secrets.use(credentials, e.node)
	if names := strings.Join(chosen, ","); names != e.chosen {
		e.chosen = names
		e.host.Changed(names)
	}
	return notes, nil
}

// Guard starts judging the guest's connections, and is called again when the guest's networks change. It must run on a thread in
// the sandbox's network namespace.
func (e *Enforcer) Guard(own []netip.Prefix) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed.Load() {
		return errStopped
	}
	if err := e.watchNode(); err != nil {
		return err
	}
	e.addresses, e.stack.Place.Near = nil, slices.Clone(e.node.ClusterCIDRs)
	for _, prefix := range own {
		e.addresses, e.stack.Place.Near = append(e.addresses, prefix.Addr()), append(e.stack.Place.Near, prefix.Masked())
	}
	notes, err := e.apply(e.library, e.override, rules.Attachments)
	if err != nil {
		return err
	}
	for _, note := range notes {
		e.log.Add(audit.Record{Event: audit.Policy, Target: e.chosen, Verdict: audit.Deny, Rule: note})
	}
	if e.queue != nil {
		return errors.Join(e.enforce(), e.flows.cut(e.rejudge))
	}
	e.flows = newFlows(e.host.Network, e.log.Add)
	if err := e.enforce(); err != nil {
		return err
	}
	e.queue, err = openQueue(rules.Queue, queueLength, e.judgePacket, e.queueFailed)
	return err
}

// enforce updates the nftables rules, the capture and the gateway. It must run on a thread in the sandbox's namespace.
func (e *Enforcer) enforce() error {
	err := errors.Join(rules.Install(e.stack.Limits().BytesPerSecond), e.setCapture(e.stack.Capture()), e.configureGateway())
	e.forgetStaleAnswers()
	return err
}

// SetPolicy loads the named policy and applies it in place of the chosen policies. If loading fails, nothing changes.
func (e *Enforcer) SetPolicy(name string) ([]string, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed.Load() {
		return nil, errStopped
	}
	library := policy.NewLibrary(e.node)
	notes, err := e.apply(library, name, e.attachments)
	if err != nil {
		return nil, err
	}
	e.library, e.override = library, name
	if keep := e.host.KeepOverride; keep != nil {
		if err := keep(name); err != nil {
			notes = append(notes, fmt.Sprintf("the policy will not outlast this VM: %v", err))
		}
	}
	e.log.Add(audit.Record{Event: audit.Policy, Target: name, Verdict: audit.Allow, Rule: "agentvm policy set"})
	if e.queue == nil {
		return notes, nil
	}
	if err := errors.Join(e.host.Network.Do(e.enforce), e.flows.cut(e.rejudge)); err != nil {
		e.fail(fmt.Errorf("a new policy could not be put in force: %w", err))
		return nil, fmt.Errorf("the container was killed, because the policy could not be put in force: %w", err)
	}
	return notes, nil
}

func (e *Enforcer) fail(err error) {
	if !e.closed.Load() {
		e.host.Fail(err)
	}
}

// Close records the connections that were still open, and stops everything. It is safe to call again.
func (e *Enforcer) Close(ctx context.Context) error {
	e.closed.Store(true)
	e.mu.Lock()
	queue, gateway, flows := e.queue, e.gateway, e.flows
	e.queue, e.gateway, e.flows = nil, nil, nil
	err := e.setCapture(false)
	if e.nodeChanges != nil {
		e.nodeChanges.Close()
	}
	e.mu.Unlock()
	e.Release()
	if queue != nil {
		err = errors.Join(err, queue.Close())
	}
	if gateway != nil {
		gateway.stop(ctx)
	}
	if flows != nil {
		flows.close()
	}
	return errors.Join(err, e.log.Close())
}
