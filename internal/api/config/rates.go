package config

import (
	"errors"
	"math"

	"github.com/agentvm/agentvm/internal/usage"
)

// Rates is the price list. A resource without a price is free.
type Rates struct {
	Currency        string  `toml:"currency"`
	RunningHour     float64 `toml:"running_hour"`
	VCPUHour        float64 `toml:"vcpu_hour"`
	GiBHour         float64 `toml:"gib_hour"`
	UsedCPUHour     float64 `toml:"used_cpu_hour"`
	UsedGiBHour     float64 `toml:"used_gib_hour"`
	SnapshotGiBHour float64 `toml:"snapshot_gib_hour"`
	SentGiB         float64 `toml:"sent_gib"`
	ReceivedGiB     float64 `toml:"received_gib"`
}

// Cost is the price of some usage, to nine decimals.
func (r Rates) Cost(a usage.Amounts) float64 {
	timed := r.RunningHour*a.RunningSeconds + r.VCPUHour*a.VCPUSeconds + r.GiBHour*a.GiBSeconds +
		r.UsedCPUHour*a.UsedCPUSeconds + r.UsedGiBHour*a.UsedGiBSeconds + r.SnapshotGiBHour*a.SnapshotGiBSeconds
	traffic := r.SentGiB*float64(a.Sent) + r.ReceivedGiB*float64(a.Received)
	return math.Round((timed/3600+traffic/(1<<30))*1e9) / 1e9
}

// Priced reports whether anything has a price.
func (r Rates) Priced() bool { return r != Rates{Currency: r.Currency} }

func (r Rates) check() error {
	for _, rate := range []float64{r.RunningHour, r.VCPUHour, r.GiBHour, r.UsedCPUHour, r.UsedGiBHour, r.SnapshotGiBHour, r.SentGiB, r.ReceivedGiB} {
		if math.IsNaN(rate) || rate < 0 || rate > 1e12 {
			return errors.New("each price in [rates] must be from 0 to 1e12")
		}
	}
	return nil
}

// TokenOf returns the token that a usage record is charged to, or "". Anyone who can annotate a pod can set the label, so it
// counts only in the API's containerd namespace, and never for a pod.
func (s *Settings) TokenOf(r usage.Record) string {
	if r.Namespace != s.Node.Namespace || r.PodNamespace != "" {
		return ""
	}
	return r.Labels["token"]
}
