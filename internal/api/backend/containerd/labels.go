package containerd

import (
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// A container's labels. A label holds at most 4 KiB, so each domain and each secret gets a separate label.
const (
	labelPrefix = "agentvm/api."

	versionLabel = labelPrefix + "version"
	ownerLabel   = labelPrefix + "owner"
	phaseLabel   = labelPrefix + "phase"
	activeLabel  = labelPrefix + "active"
	endedLabel   = labelPrefix + "ended"
	wakeLabel    = labelPrefix + "wake"
	factsLabel   = labelPrefix + "facts"
	domainLabel  = labelPrefix + "domain."
	secretLabel  = labelPrefix + "secret."

	alarmLabel      = labelPrefix + "alarm"
	deadlineLabel   = labelPrefix + "deadline"
	startingLabel   = labelPrefix + "starting"
	restartedLabel  = labelPrefix + "restarted"
	unreportedLabel = labelPrefix + "restart-untold"

	labelVersion = "1"
)

// The phases of a sandbox, in order. Each is set before its work begins, so that another process can finish the work.
const (
	creating = "creating"
	ready    = "ready"
	expiring = "expiring"
	expired  = "expired"
	deleting = "deleting"
)

// facts is the part of a sandbox's record that never changes.
type facts struct {
	Name         string        `json:"name,omitempty"`
	Image        string        `json:"image"`
	Template     string        `json:"template,omitempty"`
	User         string        `json:"user,omitempty"`
	Parent       string        `json:"parent,omitempty"`
	Origin       string        `json:"origin"`
	Memory       int64         `json:"memory_bytes,omitempty"`
	Disk         int64         `json:"disk_bytes,omitempty"`
	ExpiresAfter time.Duration `json:"expires_after_nanos,omitempty"`
	IdleSuspend  time.Duration `json:"idle_suspend_nanos,omitempty"`
	MaxLifetime  time.Duration `json:"max_lifetime_nanos,omitempty"`
	NoNetwork    bool          `json:"no_network,omitempty"`
	Widest       string        `json:"widest,omitempty"`
	Policy       string        `json:"policy,omitempty"`
}

// box is a sandbox as its container describes it. Status is not set.
type box struct {
	backend.Sandbox
	phase string
	// ended is when the sandbox expired. wakeAt is its last scheduled wake, before which it does not expire.
	ended, wakeAt time.Time
	// deadline is the end of the lifetime, counted from the first start. It is zero before that start, or without a lifetime.
	deadline time.Time
	// starting is the first call into a new VM, until the toolbox has answered it.
	starting toolbox.Op
	// restartUnreported is true until the result of code or of a command has carried the backend.Notice.
	restartUnreported bool
	// user and env come from the image. origin is the ID of the sandbox's first ancestor, or of the sandbox itself.
	user, origin, snapshotter string
	env                       []string
}

func timeLabel(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }

func (b *box) labels() map[string]string {
	encoded, _ := json.Marshal(facts{ // These types always encode.
		Name: b.Name, Image: b.Image, Template: b.Template, User: b.user, Parent: b.Parent, Origin: b.origin, Memory: b.Memory, Disk: b.Disk,
		ExpiresAfter: b.ExpiresAfter, IdleSuspend: b.IdleSuspend, MaxLifetime: b.MaxLifetime,
		NoNetwork: b.Network.Disabled, Widest: b.Network.Widest, Policy: b.Network.Policy,
	})
	labels := map[string]string{
		versionLabel: labelVersion, ownerLabel: b.Owner, phaseLabel: b.phase, activeLabel: timeLabel(b.LastActive), factsLabel: string(encoded),
	}
	for i, domain := range b.Network.AllowedDomains {
		labels[domainLabel+strconv.Itoa(i)] = domain
	}
	for i, secret := range b.Network.Secrets {
		labels[secretLabel+strconv.Itoa(i)] = secret.Name + " " + secret.Domain
	}
	return labels
}

func readLabels(id string, created time.Time, labels map[string]string) (b *box, err error) {
	if err := stored.CheckVersion("the record of "+id, labels[versionLabel], labelVersion); err != nil {
		return nil, err
	}
	var f facts
	if err := json.Unmarshal([]byte(labels[factsLabel]), &f); err != nil {
		return nil, fmt.Errorf("the labels of %s are damaged: %w", id, err)
	}
	b = &box{phase: labels[phaseLabel], user: f.User, origin: f.Origin, Sandbox: backend.Sandbox{ID: id, Created: created, Parent: f.Parent, Spec: backend.Spec{
		Owner: labels[ownerLabel], Name: f.Name, Image: f.Image, Template: f.Template, Memory: f.Memory, Disk: f.Disk,
		ExpiresAfter: f.ExpiresAfter, IdleSuspend: f.IdleSuspend, MaxLifetime: f.MaxLifetime,
		Network: backend.Network{Disabled: f.NoNetwork, Widest: f.Widest, Policy: f.Policy, AllowedDomains: numbered(labels, domainLabel)},
	}}}
	for _, secret := range numbered(labels, secretLabel) {
		name, domain, _ := strings.Cut(secret, " ")
		b.Network.Secrets = append(b.Network.Secrets, backend.Secret{Name: name, Domain: domain})
	}
	if b.LastActive, err = time.Parse(time.RFC3339Nano, labels[activeLabel]); err != nil {
		return nil, fmt.Errorf("the labels of %s are damaged: %w", id, err)
	}
	for label, field := range map[string]*time.Time{
		endedLabel: &b.ended, wakeLabel: &b.wakeAt, alarmLabel: &b.Alarm, deadlineLabel: &b.deadline, restartedLabel: &b.Restarted,
	} {
		*field, _ = time.Parse(time.RFC3339Nano, labels[label]) // Each may be absent.
	}
	b.starting, b.restartUnreported = toolbox.Op(labels[startingLabel]), labels[unreportedLabel] != ""
	return b, nil
}

func numbered(labels map[string]string, prefix string) (values []string) {
	for {
		value, ok := labels[prefix+strconv.Itoa(len(values))]
		if !ok {
			return values
		}
		values = append(values, value)
	}
}

func (b *box) isHidden() bool { return b.phase == creating || b.phase == deleting }

// lifetimeLeft returns false if the lifetime has no limit.
func (b *box) lifetimeLeft() (left time.Duration, limited bool) {
	if !b.deadline.IsZero() {
		return time.Until(b.deadline), true
	}
	return time.Until(b.Created.Add(b.MaxLifetime)), b.MaxLifetime > 0 // Sandboxes of an earlier release have no deadline label.
}

// expiryReason returns why the sandbox is due to expire, or "" if it is not.
func (b *box) expiryReason() string {
	if left, limited := b.lifetimeLeft(); limited && left <= 0 {
		return "it has reached its lifetime"
	}
	if b.ExpiresAfter > 0 && min(time.Since(b.LastActive), time.Since(b.wakeAt)) > b.ExpiresAfter {
		return fmt.Sprintf("it has expired, after %s without a request", b.ExpiresAfter)
	}
	return ""
}

func (b *box) hasExpired() bool { return b.phase != ready || b.expiryReason() != "" }
