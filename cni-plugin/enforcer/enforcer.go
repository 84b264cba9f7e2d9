// Package enforcer is the privileged half of a sandbox's egress control, which runs in the shim. It holds the policy in
// force, judges each new connection, keeps the audit log, reads secrets, and runs the gateway.
//
// Of what a guest sends it reads only IP and port numbers.
//
// Call New and Prepare, Provide before each container is created, Guard before the tap comes up, and Close after the VM
// ends.
package enforcer

import (
	"context"
	"errors"
	"fmt"
	"io"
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

	"github.com/agentvm/agentvm/cni-plugin/rules"
	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
)

// Host is what a warden needs of its sandbox.
type Host struct {
	Network *network.Namespace
	// Dir is a directory for the warden's files, which the sandbox removes.
	Dir string
	// Gateway is the program, which Launch starts in the sandbox's cgroup and namespace, to run as UID.
	Gateway string
	UID     int
	Launch  func(*exec.Cmd) error
	// Protect replaces the sets of protected and of hidden paths.
	Protect func(protect, hide []string) error
	// Changed is told the names of the chosen policies, whenever they change.
	Changed func(policy string)
	// Override is the policy that the operator has set in an earlier run, if that still applies. KeepOverride, unless it is
	// nil, is given each one that is set.
	Override     string
	KeepOverride func(policy string) error
	// Fail ends the sandbox, because its egress can no longer be controlled.
	Fail func(error)
}

var errStopped = errors.New("the container has stopped")

// Enforcer is one sandbox's.
type Enforcer struct {
	node     settings.Node
	log      *audit.Log
	names    names
	rechecks singleflight.Group
	repeats  repeats
	secrets  secrets
	closed   atomic.Bool

	// mu is held through each verdict and each change of policy, so that no connection falls between the two.
	mu           sync.Mutex
	host         Host
	library      *policy.Library
	choice       policy.Choice
	override     string
	stack        policy.Stack
	chosen       string
	roots        []byte
	addresses    []netip.Addr
	placeholders map[string]string // by credential, for as long as the sandbox lives
	inUse        map[string]string // the part of those that the present policy has
	trusted      bool              // whether the guest trusts the gateway
	inherited    []byte            // the CA of the sandbox's origin
	resolvConf   string
	resolvText   []byte // as last read
	resolvers    resolvers
	nodeChanges  *network.Watcher
	nodeUnread   bool // whether the last reading of the node's networks failed
	newFlows     *rate.Limiter
	flows        *flows
	gateway      *gateway
	capture      io.Closer
	queue        io.Closer
	hold         *hold
}

// New checks a container's choice of policy, and takes nothing yet.
func New(node settings.Node, identity audit.Identity, choice policy.Choice) (*Enforcer, error) {
	e := &Enforcer{node: node, log: audit.New(node, identity), library: policy.NewLibrary(node), choice: choice, placeholders: map[string]string{}}
	_, _, err := e.library.Resolve(policy.Request{Choices: []policy.Choice{choice}})
	return e, err
}

// Prepare resolves the policy and puts it in force for files. resolvConf is the host's file that the sandbox has at
// /etc/resolv.conf, if any. Prepare returns a copy for the guest to have in its place: the gateway believes those
// resolvers, so a guest must not be able to choose them.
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
	attachments, err := e.attachments()
	if err != nil {
		return "", err
	}
	r, err := e.resolve(e.library, e.override, attachments)
	if err != nil {
		return "", err
	}
	if e.trusted = len(r.credentials) > 0 || e.inherited != nil; e.trusted {
		if err := e.startGateway(true); err != nil {
			return "", err
		}
		if err := e.passOnAuthority(); err != nil {
			return "", err
		}
	}
	if _, err := e.adopt(r); err != nil {
		return "", err
	}
	return filepath.Join(host.Dir, resolvConfCopy), nil
}

// write makes a file that any of the container's users can read, whatever the shim's umask.
func (e *Enforcer) write(name string, content []byte) (string, error) {
	path := filepath.Join(e.host.Dir, name)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, content, 0o644)); err != nil {
		return "", err
	}
	return path, os.Chmod(path, 0o644)
}

// Record adds to the sandbox's audit log.
func (e *Enforcer) Record(r audit.Record) {
	if r.Event == audit.Lookup && r.Verdict == audit.Allow {
		e.names.learn(r.Target, r.Answers)
	}
	// A resolver asks for both kinds of address at once, and that is one denial.
	if r.Event != audit.Lookup || r.Verdict == audit.Allow || !e.repeats.seen(r.Target+" "+r.Protocol+" "+strings.Replace(r.Detail, "AAAA", "A", 1)) {
		e.log.Add(r)
	}
}

// resolution is a policy that has been read and checked, and is not yet in force.
type resolution struct {
	stack       policy.Stack
	chosen      string
	roots       []byte
	credentials []*policy.Credential
}

// resolve adds what the CNI plugin has recorded by now to the container's own choice.
func (e *Enforcer) resolve(library *policy.Library, override string, attachments map[string]rules.Attachment) (r resolution, err error) {
	request := policy.Request{Choices: []policy.Choice{e.choice}, Override: override}
	for _, key := range slices.Sorted(maps.Keys(attachments)) {
		request.Networks = append(request.Networks, attachments[key].Network)
		request.Choices = append(request.Choices, attachments[key].Pod)
	}
	layers, chosen, err := library.Resolve(request)
	if err != nil {
		return r, err
	}
	r.stack, r.chosen = policy.Stack{Layers: layers, Imposed: library.Imposed(request), Place: e.stack.Place}, strings.Join(chosen, ",")
	if r.credentials, err = Available(r.stack.Credentials()); err == nil {
		r.roots, err = ReadRoots(r.stack.Trust())
	}
	return r, err
}

func (e *Enforcer) attachments() (found map[string]rules.Attachment, err error) {
	err = e.host.Network.Do(func() error {
		found, err = rules.Attachments()
		return err
	})
	return found, err
}

// adopt puts a resolution in force for files and new connections, and returns what the operator should know.
func (e *Enforcer) adopt(r resolution) (notes []string, err error) {
	protect, hide := r.stack.Protect(), r.stack.Hide()
	if e.stack.Layers == nil || !slices.Equal(protect, e.stack.Protect()) || !slices.Equal(hide, e.stack.Hide()) {
		if err := e.host.Protect(protect, hide); err != nil {
			return nil, fmt.Errorf("protect paths: %w", err)
		}
	}
	e.stack, e.roots, e.inUse, e.newFlows = r.stack, r.roots, map[string]string{}, nil
	if note := e.chooseResolvers(); note != "" {
		notes = append(notes, note)
	}
	if perSecond := e.stack.Limits().ConnectionsPerSecond; perSecond > 0 {
		e.newFlows = rate.NewLimiter(rate.Limit(perSecond), max(int(perSecond), 1))
	}
	for _, c := range r.credentials {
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
	e.secrets.use(r.credentials, e.node)
	if r.chosen != e.chosen {
		e.chosen = r.chosen
		e.host.Changed(r.chosen)
	}
	return notes, nil
}

// Guard starts to judge the guest's connections, and is called again when its networks change. It runs on a thread in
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
	attachments, err := rules.Attachments()
	if err != nil {
		return err
	}
	r, err := e.resolve(e.library, e.override, attachments)
	if err != nil {
		return err
	}
	notes, err := e.adopt(r)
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
	e.queue, err = e.listenForPackets()
	return err
}

// enforce brings the kernel and the gateway up to date. It runs on a thread in the namespace.
func (e *Enforcer) enforce() error {
	err := errors.Join(rules.Install(e.stack.Limits().BytesPerSecond), e.setCapture(e.stack.Capture()), e.configureGateway())
	e.forgetPodsAnswers()
	return err
}

// SetPolicy replaces the chosen policy by one that is read now. If it cannot be read, nothing changes.
func (e *Enforcer) SetPolicy(name string) ([]string, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed.Load() {
		return nil, errStopped
	}
	attachments, err := e.attachments()
	if err != nil {
		return nil, err
	}
	library := policy.NewLibrary(e.node)
	r, err := e.resolve(library, name, attachments)
	if err != nil {
		return nil, err
	}
	notes, err := e.adopt(r)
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

// Close records the connections that were still open, and stops everything. It can be repeated.
func (e *Enforcer) Close(ctx context.Context) error {
	e.closed.Store(true)
	e.mu.Lock()
	queue, gateway, flows := e.queue, e.gateway, e.flows
	e.queue, e.gateway, e.flows = nil, nil, nil
	err := e.setCapture(false)
	e.release()
	if e.nodeChanges != nil {
		e.nodeChanges.Close()
	}
	e.mu.Unlock()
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
