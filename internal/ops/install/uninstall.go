package install

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/sandbox/inventory"
	"github.com/agentvm/agentvm/internal/settings"
)

// removers holds, for each owner, a function that returns a file's text without what an install added.
var removers = map[string]func(document) (string, error){
	forAgentvm: removeSettings, forContainerd: removeHandler, forDocker: removeDockerRuntime,
	forK3s: removeFromTemplate, forRKE2: removeFromTemplate,
}

// Uninstall reverts the changes that the receipt lists, and keeps the users' data. Unless force is set, it fails while
// sandboxes are running.
func Uninstall(ctx context.Context, options Options, force bool) error {
	p, err := newPlan(options)
	if err != nil {
		return err
	}
	defer p.unlock()
	if !p.exists(receiptPath(p.Prefix)) {
		p.printf("agentvm is not installed under %s", p.Prefix)
		return p.removeLibDir()
	}
	node, err := p.checkIdle(force)
	for _, path := range slices.Sorted(maps.Keys(p.receipt.Edits)) {
		if err == nil {
			err = p.revert(path, p.receipt.Edits[path])
		}
	}
	if err != nil {
		return fmt.Errorf("%w\nnothing was changed", err)
	}
	for _, path := range slices.Sorted(maps.Keys(p.receipt.Links)) {
		if p.isOurLink(path) {
			p.planRemoval(path)
		}
	}
	for _, path := range slices.Sorted(maps.Keys(p.receipt.Programs)) {
		if p.isOurProgram(path) {
			p.planRemoval(path)
		}
	}
	p.planRemoval(receiptPath(p.Prefix))
	p.note("your settings, policies and secrets stay in %s, and volumes, templates, audit logs and usage records in %s", filepath.Dir(p.Config), node.StateDir)
	if err := p.apply(ctx); err != nil {
		return err
	}
	return errors.Join(p.removeLibDir(), p.reloadDaemons(ctx))
}

func (p *plan) planRemoval(path string) {
	p.add("remove "+path, func() error { return p.remove(p.resolveParent(path)) })
}

func (p *plan) removeLibDir() error {
	err := p.pruneReleases("")
	if !p.DryRun {
		// These fail, as intended, if the directory is not empty.
		_ = os.Remove(p.resolve(filepath.Join(p.Prefix, releasesDir)))
		_ = os.Remove(p.resolve(filepath.Join(p.Prefix, libDir)))
	}
	return err
}

func (p *plan) checkIdle(force bool) (settings.Node, error) {
	content, readErr := p.read(p.Config)
	node, err := settings.Parse(p.Config, []byte(content))
	if err := cmp.Or(readErr, err); err != nil {
		return node, err
	}
	rooted := node
	rooted.RunDir = p.resolve(node.RunDir)
	records, err := inventory.List(rooted)
	var running []string
	for _, r := range records {
		if r.Status != inventory.Lost {
			running = append(running, fmt.Sprintf("%s/%.12s", r.Namespace, r.ID))
		}
	}
	switch {
	case force && len(running) > 0:
		p.note("these sandboxes go on running, but nothing will clean up after one whose shim dies: %s", strings.Join(running, ", "))
	case len(running) > 0:
		return node, fmt.Errorf("sandboxes are running: %s\nremove them first, or use --force", strings.Join(running, ", "))
	case !force && err != nil:
		return node, fmt.Errorf("cannot tell whether sandboxes are running: %w", err)
	}
	return node, nil
}

// revert restores the original file if nobody has changed it since the install. Otherwise it removes only agentvm's lines.
func (p *plan) revert(path string, e edit) error {
	d, err := p.open(path)
	if err != nil || !d.exists {
		return err
	}
	text, err := removers[e.Owner](d)
	if err != nil {
		return err
	}
	switch restartable := units[e.Owner] != ""; {
	case text == d.text:
		if restartable && strings.Contains(text, runtimeType) {
			p.note("%s has lost the comments around the runtime %s: remove that yourself", path, handler)
		}
		return nil
	case restartable:
		files, err := p.loadContainerd(e.Main)
		if err := cmp.Or(err, checkNotDefault(files)); err != nil {
			return err
		}
		if !disablesCRI(files) {
			p.markStale(e.Owner)
		}
	case e.Owner == forDocker:
		p.reloadDocker = true
	}

	if checksum([]byte(d.mark+d.text)) == e.Written {
		if e.Backup == "" {
			p.add("remove "+path, func() error { return p.remove(p.resolve(path)) })
			return nil
		}
		// A backup from a later install can contain the lines that an earlier install added.
		if backup, err := p.open(e.Backup); err == nil && backup.exists {
			if original, err := removers[e.Owner](backup); err == nil {
				p.rewrite(d, original, "", "restore "+path)
				p.add("", func() error { return p.remove(p.resolveParent(e.Backup)) })
				return nil
			}
		}
	}
	p.rewrite(d, text, p.backupPath(path, e.Main), "take agentvm's lines out of "+path)
	return nil
}
