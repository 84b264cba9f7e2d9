// Package audit records what each sandbox reached and tried to reach, in JSON Lines files that outlive the sandbox.
package audit

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/log"
	"golang.org/x/time/rate"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

// The values of Record.Event.
const (
	Lookup     = "lookup"
	Connect    = "connect"
	Close      = "close"
	Credential = "credential"
	Protect    = "protect"
	Hide       = "hide"
	Policy     = "policy"
	Dropped    = "dropped"
)

// The values of Record.Verdict.
const (
	Allow = "allow"
	Deny  = "deny"
)

// DetailCut marks the denial of a connection that was open when the policy changed.
const DetailCut = "cut by a change of policy"

const (
	formatVersion = 1
	identityFile  = "sandbox.json"
	logFile       = "audit.jsonl"
	// CaptureFile is the packet capture that a policy can ask for.
	CaptureFile = "capture.pcapng"

	logSize = 4 << 20
	// A guest can cause records without end. Past this rate they are counted instead.
	recordsPerSecond, recordBurst = 500, 10_000
)

// Identity names the sandbox that a record belongs to.
type Identity struct {
	Sandbox   string `json:"sandbox"`
	Namespace string `json:"namespace"`
	Name      string `json:"name,omitempty"`
	// PodNamespace is the Kubernetes namespace of a pod.
	PodNamespace string `json:"pod_namespace,omitempty"`
}

// Record is one line of the log. docs/audit.md describes each field.
type Record struct {
	Version int       `json:"version"`
	Time    time.Time `json:"time"`
	Identity
	Event    string       `json:"event"`
	Target   string       `json:"target"`
	Verdict  string       `json:"verdict"`
	Rule     string       `json:"rule"`
	Protocol string       `json:"protocol,omitempty"`
	Address  netip.Addr   `json:"address,omitzero"`
	Answers  []netip.Addr `json:"answers,omitempty"`
	Detail   string       `json:"detail,omitempty"`
	Sent     *uint64      `json:"bytes_sent,omitempty"`
	Received *uint64      `json:"bytes_received,omitempty"`
	Count    uint64       `json:"count,omitempty"`
}

// Log writes one sandbox's audit log. It creates no file until the first record.
type Log struct {
	node     settings.Node
	identity Identity

	mu      sync.Mutex // guards the fields below
	file    *Rotating
	allowed map[string]*rate.Limiter // by verdict, so that a flood of one kind does not hide the other
	dropped uint64
	warned  bool
	closed  bool
}

// New returns a container's log, which continues the log of its earlier runs.
func New(node settings.Node, identity Identity) *Log {
	return &Log{node: node, identity: identity, allowed: map[string]*rate.Limiter{
		Allow: rate.NewLimiter(recordsPerSecond, recordBurst), Deny: rate.NewLimiter(recordsPerSecond, recordBurst),
	}}
}

func root(node settings.Node) string { return filepath.Join(node.StateDir, "audit") }

// Open opens a file in the sandbox's audit directory. The file is rotated at size, and each part starts with header.
func (l *Log) Open(name string, size int64, header []byte) (*Rotating, error) {
	dir := TrailOf(l.node, l.identity).Dir
	identity, err := json.Marshal(stored{formatVersion, l.identity})
	if err != nil {
		return nil, err
	}
	unlock, err := claim(dir)
	if err != nil {
		return nil, err
	}
	// The limit keeps one sandbox from filling the node's whole allowance.
	r := &Rotating{path: filepath.Join(dir, name), limit: min(size, int64(l.node.AuditSize)/4/parts), header: header, unlock: unlock}
	r.rotated = func() { prune(l.node) }
	if err := errors.Join(os.WriteFile(filepath.Join(dir, identityFile), identity, 0o600), r.open()); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	r.rotated()
	return r, nil
}

// Add writes a record. Text that may come from a guest is escaped and truncated.
func (l *Log) Add(r Record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if limiter := l.allowed[r.Verdict]; l.closed || limiter == nil || r.Event != Policy && !limiter.Allow() {
		l.dropped++
		return
	}
	l.noteDropped()
	r.Target, r.Detail, r.Rule = tail.Printable(r.Target), tail.Printable(r.Detail), tail.Printable(r.Rule)
	if !l.write(r) {
		l.dropped++
	}
}

func (l *Log) noteDropped() {
	if l.dropped > 0 && l.write(Record{Event: Dropped, Count: l.dropped, Rule: "records came too fast, or the disk was full"}) {
		l.dropped = 0
	}
}

func (l *Log) write(r Record) bool {
	r.Version, r.Time, r.Identity = formatVersion, time.Now().UTC(), l.identity
	line, err := json.Marshal(r)
	if err == nil && l.file == nil {
		l.file, err = l.Open(logFile, logSize, nil)
	}
	if err == nil {
		_, err = l.file.Write(append(line, '\n'))
	}
	if err != nil && !l.warned {
		l.warned = true
		log.L.WithError(err).Error("audit records are being lost")
	}
	return err == nil
}

// Close ends the log, and keeps its files.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.noteDropped()
	l.closed = true
	if l.file == nil {
		return nil
	}
	return l.file.Close()
}
