// Package usage meters sandboxes by the host's counters, and keeps the records that a billing system reads.
//
// A finished record is appended to the ledger, which all sandboxes share. Until then it is in its run's checkpoint,
// from which Recover finishes it if the shim dies. docs/usage.md has the format and the guarantees.
package usage

import (
	"math"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
)

const formatVersion = 1

// Record is what one run of a sandbox used from Start to End.
type Record struct {
	Version int `json:"version"`
	// ID is Run and Sequence together.
	ID       string `json:"id"`
	Run      string `json:"run"`
	Sequence int    `json:"sequence"`
	audit.Identity
	Labels map[string]string `json:"labels,omitempty"`
	VCPUs  int               `json:"vcpus"`
	Memory int64             `json:"memory_bytes"`
	Start  time.Time         `json:"start"`
	End    time.Time         `json:"end"`
	Amounts
	// Open marks a record that is not in the ledger yet, and may still grow.
	Open bool `json:"open,omitempty"`
}

// Amounts are the quantities that add up over records.
type Amounts struct {
	RunningSeconds   float64 `json:"running_seconds"`
	SuspendedSeconds float64 `json:"suspended_seconds"`
	// VCPUSeconds and GiBSeconds are the VM's size times its running time.
	VCPUSeconds        float64 `json:"vcpu_seconds"`
	GiBSeconds         float64 `json:"gib_seconds"`
	UsedCPUSeconds     float64 `json:"used_cpu_seconds"`
	UsedGiBSeconds     float64 `json:"used_gib_seconds"`
	SnapshotGiBSeconds float64 `json:"snapshot_gib_seconds"`
	Sent               uint64  `json:"sent_bytes"`
	Received           uint64  `json:"received_bytes"`
	DiskRead           uint64  `json:"disk_read_bytes"`
	DiskWritten        uint64  `json:"disk_written_bytes"`
}

func (a *Amounts) fields() (seconds []*float64, bytes []*uint64) {
	seconds = []*float64{
		&a.RunningSeconds, &a.SuspendedSeconds, &a.VCPUSeconds, &a.GiBSeconds, &a.UsedCPUSeconds, &a.UsedGiBSeconds, &a.SnapshotGiBSeconds,
	}
	return seconds, []*uint64{&a.Sent, &a.Received, &a.DiskRead, &a.DiskWritten}
}

// Add adds b to a. Sums are kept to nine decimals, so that the noise of binary fractions does not show.
func (a *Amounts) Add(b Amounts) {
	seconds, bytes := a.fields()
	moreSeconds, moreBytes := b.fields()
	for i, sum := range seconds {
		*sum = math.Round((*sum+*moreSeconds[i])*1e9) / 1e9
	}
	for i, sum := range bytes {
		*sum += *moreBytes[i]
	}
}

// Window is the time from Since up to, but not including, Until. A zero bound is no bound.
type Window struct{ Since, Until time.Time }

func (w Window) overlaps(r Record) bool {
	return (r.End.After(w.Since) || !r.Start.Before(w.Since)) && (w.Until.IsZero() || r.Start.Before(w.Until))
}

// Clip trims a record to the window, and scales its amounts as if usage had been even. The shares of adjacent windows add up to
// the whole.
func (w Window) Clip(r Record) Record {
	start, length := r.Start, r.End.Sub(r.Start)
	if r.Start.Before(w.Since) {
		r.Start = w.Since.UTC()
	}
	if !w.Until.IsZero() && r.End.After(w.Until) {
		r.End = w.Until.UTC()
	}
	if r.End.Sub(r.Start) == length {
		return r
	}
	from, to := float64(r.Start.Sub(start))/float64(length), float64(r.End.Sub(start))/float64(length)
	seconds, bytes := r.fields()
	for _, n := range seconds {
		*n *= to - from
	}
	for _, n := range bytes {
		*n = uint64(float64(*n)*to) - uint64(float64(*n)*from)
	}
	return r
}
