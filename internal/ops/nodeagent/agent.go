// Package nodeagent manages one Kubernetes node for the DaemonSet in deploy/. It keeps agentvm installed, keeps the node's
// ready label accurate, copies policies and secrets to the node, and prints the node's audit logs.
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
	// These delays are multiples of Agent.Interval.
	retryAfter, recheckAfter = 60, 3600
)

// Host installs, checks and removes agentvm on the node.
type Host interface {
	// Install passes settings and ranges to the installer, as the Settings and MoreCIDRs of an install.Request.
	Install(ctx context.Context, settings []byte, ranges []netip.Prefix) error
	Uninstall(ctx context.Context) error
	// Doctor returns the checks that failed.
	Doctor(ctx context.Context) error
	Settings() (settings.Node, error)
}

// Agent reconciles one node with the settings, policies and secrets that are mounted in its pod.
type Agent struct {
	Host    Host
	Cluster *Cluster
	// Volumes is the directory that contains the pod's volumes: settings, policies and secrets.
	Volumes string
	// Interval is how often the agent checks for changes.
	Interval time.Duration
	// Audit receives the audit records as JSON Lines. Log receives all other output.
	Audit io.Writer
	Log   *log.Logger
}

// status is the label and the annotation that the agent publishes on the Node object.
type status struct {
	ready   bool
	message string
}

// Run reconciles the node until ctx is cancelled. It leaves agentvm installed.
func (a *Agent) Run(ctx context.Context) {
	var printing sync.WaitGroup
	defer printing.Wait()
	printing.Go(func() { a.printAudit(ctx) })

	var (
		applied   []byte
		due       time.Time
		checked   bool
		notReady  error
		published status
	)
	report, reportCluster := a.reporter(), a.reporter()
	for ; ctx.Err() == nil; sleep(ctx, a.Interval) {
		wanted, settingsErr := a.wantedSettings()
		// applied is nil after an install that kept the node's old settings, so then even empty settings must be installed.
		if settingsErr == nil && (applied == nil || !bytes.Equal(wanted, applied)) {
			due = time.Time{}
		}
		var clusterErr error
		runDoctor := false
		if time.Now().After(due) {
			var ranges []netip.Prefix
			if ranges, clusterErr = a.Cluster.ranges(ctx); clusterErr == nil {
				applied, runDoctor = wanted, true
				notReady = a.Host.Install(ctx, wanted, ranges)
			}
		}
		// Files are copied before doctor runs, because the node's ceiling policy may be among them.
		changed := false
		node, filesErr := a.Host.Settings()
		if filesErr == nil {
			changed, filesErr = a.mirrorVolumes(node, readVolume)
		}
		if runDoctor {
			if notReady == nil {
				notReady = a.Host.Doctor(ctx)
			}
			checked, published, due = true, status{}, time.Now().Add(recheckAfter*a.Interval)
			if notReady != nil {
				due = time.Now().Add(retryAfter * a.Interval)
			}
		} else if changed && notReady != nil {
			due = time.Time{}
		}
		if ctx.Err() != nil {
			return
		}
		problems := errors.Join(notReady, settingsErr, filesErr)
		report(problems)
		if now := (status{notReady == nil, summary(problems)}); checked && now != published {
			if err := a.Cluster.publish(ctx, now); err != nil {
				clusterErr = err
			} else {
				published = now
				a.Log.Printf("%s is %t", ReadyLabel, now.ready)
			}
		}
		reportCluster(clusterErr)
	}
}

// Uninstall removes the ready label, and uninstalls agentvm once the node's sandboxes have ended. It then waits for ctx,
// because the DaemonSet would restart a pod that exits.
func (a *Agent) Uninstall(ctx context.Context) {
	report := a.reporter()
	for ; ctx.Err() == nil; sleep(ctx, 5*a.Interval) {
		// The settings say where the copied files are, so they are read before the uninstall reverts them.
		node, err := a.Host.Settings()
		if err = errors.Join(err, a.Cluster.publish(ctx, status{message: "uninstalling"})); err == nil {
			err = a.Host.Uninstall(ctx)
		}
		if err == nil {
			_, err = a.mirrorVolumes(node, func(string) (map[string][]byte, error) { return nil, nil })
		}
		if err == nil {
			err = a.Cluster.publish(ctx, status{})
		}
		report(err)
		if err == nil {
			a.Log.Print("agentvm is uninstalled")
			<-ctx.Done()
		}
	}
}

// wantedSettings reads the settings volume. On an error it returns nil, which makes an install keep the node's settings.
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

// reporter returns a function that logs an error, unless it repeats the previous error.
func (a *Agent) reporter() func(error) {
	last := ""
	return func(err error) {
		message := fmt.Sprint(err)
		if err != nil && message != last {
			a.Log.Print(message)
		}
		last = message
	}
}

func summary(problems error) string {
	if problems == nil {
		return "ok"
	}
	return fmt.Sprintf("%.2000s", strings.ReplaceAll(problems.Error(), "\n", "; "))
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
