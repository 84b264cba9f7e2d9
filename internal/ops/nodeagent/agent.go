// Package nodeagent looks after one node of a cluster for the DaemonSet in deploy/: it keeps agentvm installed, the
// node's label true and its policies and secrets in step, and prints its audit logs.
package nodeagent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/netip"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/agentvm/agentvm/internal/settings"
)

const (
	// ReadyLabel is "true" on a node that has passed doctor.
	ReadyLabel = "io.agentvm.ready"
	// StatusAnnotation says what is wrong with a node, or "ok".
	StatusAnnotation = "io.agentvm.status"

	settingsKey = "config.toml"
	// These count in units of Agent.Every.
	retryAfter, recheckAfter = 60, 3600
)

// Host is the node's software.
type Host interface {
	// Install takes what install.Request has as Settings and MoreCIDRs.
	Install(ctx context.Context, settings []byte, ranges []netip.Prefix) error
	Uninstall(ctx context.Context) error
	// Doctor returns the checks that failed.
	Doctor(ctx context.Context) error
	Settings() (settings.Node, error)
}

// Agent is one node's.
type Agent struct {
	Host    Host
	Cluster *Cluster
	// Volumes holds the pod's volumes: settings, policies and secrets.
	Volumes string
	// Every is how often it looks for changes.
	Every time.Duration
	// Audit gets the records as JSON Lines, and Log all else.
	Audit io.Writer
	Log   *log.Logger
}

// status is what the Node object shows.
type status struct {
	ready bool
	words string
}

// Run goes on until ctx ends, and leaves the node as it is then.
func (a *Agent) Run(ctx context.Context) {
	var printing sync.WaitGroup
	defer printing.Wait()
	printing.Go(func() { a.printAudit(ctx) })

	var (
		applied   []byte
		due       time.Time
		examined  bool
		unfit     error
		published status
	)
	complain, complainOfCluster := a.reporter(), a.reporter()
	for ; ctx.Err() == nil; pause(ctx, a.Every) {
		wanted, settingsErr := a.wantedSettings()
		// An install without settings has kept the node's, which may differ even from empty ones.
		if settingsErr == nil && (applied == nil || !bytes.Equal(wanted, applied)) {
			due = time.Time{}
		}
		var clusterErr error
		examine := false
		if time.Now().After(due) {
			var ranges []netip.Prefix
			if ranges, clusterErr = a.Cluster.ranges(ctx); clusterErr == nil {
				applied, examine = wanted, true
				unfit = a.Host.Install(ctx, wanted, ranges)
			}
		}
		// Doctor comes after this, because the node's ceiling may be among the policies.
		changed := false
		node, filesErr := a.Host.Settings()
		if filesErr == nil {
			changed, filesErr = a.mirrorVolumes(node, readVolume)
		}
		if examine {
			if unfit == nil {
				unfit = a.Host.Doctor(ctx)
			}
			examined, published, due = true, status{}, time.Now().Add(recheckAfter*a.Every)
			if unfit != nil {
				due = time.Now().Add(retryAfter * a.Every)
			}
		} else if changed && unfit != nil {
			due = time.Time{}
		}
		if ctx.Err() != nil {
			return
		}
		faults := errors.Join(unfit, settingsErr, filesErr)
		complain(faults)
		if now := (status{unfit == nil, summary(faults)}); examined && now != published {
			if err := a.Cluster.publish(ctx, now); err != nil {
				clusterErr = err
			} else {
				published = now
				a.Log.Printf("%s is %t", ReadyLabel, now.ready)
			}
		}
		complainOfCluster(clusterErr)
	}
}

// Retire takes the label off, and uninstalls once the node's sandboxes have ended. Then it waits for ctx, because a
// DaemonSet would start it again.
func (a *Agent) Retire(ctx context.Context) {
	complain := a.reporter()
	for ; ctx.Err() == nil; pause(ctx, 5*a.Every) {
		// The uninstall takes back settings, which may say where the files are.
		node, err := a.Host.Settings()
		if err = errors.Join(err, a.Cluster.publish(ctx, status{words: "uninstalling"})); err == nil {
			err = a.Host.Uninstall(ctx)
		}
		if err == nil {
			_, err = a.mirrorVolumes(node, func(string) (map[string][]byte, error) { return nil, nil })
		}
		if err == nil {
			err = a.Cluster.publish(ctx, status{})
		}
		if complain(err); err == nil {
			a.Log.Print("agentvm is uninstalled")
			<-ctx.Done()
		}
	}
}

// wantedSettings returns nil with an error, which keeps the settings that the node has.
func (a *Agent) wantedSettings() ([]byte, error) {
	files, err := readVolume(filepath.Join(a.Volumes, "settings"))
	for name := range files {
		if name != settingsKey {
			err = fmt.Errorf("the key must be %s, not %q", settingsKey, name)
		}
	}
	if err == nil {
		_, err = settings.Parse(settingsKey, files[settingsKey])
	}
	if err != nil {
		return nil, fmt.Errorf("the settings were not taken: %w", err)
	}
	return append([]byte{}, files[settingsKey]...), nil
}

// reporter returns a function that logs an error unless it was also the last one.
func (a *Agent) reporter() func(error) {
	last := ""
	return func(err error) {
		if words := fmt.Sprint(err); words != last {
			if last = words; err != nil {
				a.Log.Print(words)
			}
		}
	}
}

func summary(faults error) string {
	if faults == nil {
		return "ok"
	}
	return fmt.Sprintf("%.2000s", strings.ReplaceAll(faults.Error(), "\n", "; "))
}

func pause(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
