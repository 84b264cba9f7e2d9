package inventory

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/host/users"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/stored"
)

// A sandbox's directory is its jail. The owner keeps the jail locked, so only a crash leaves a jail unlocked. The
// parent directory is locked from the creation of a jail until that jail is locked, and while Abandoned examines the jails.

func jailsDir(node settings.Node) string { return filepath.Join(node.StateDir, "jails") }

// LockJail creates the jail and locks it. It first deletes the jail of an earlier run, which a power loss leaves.
func (f Footprint) LockJail() (unlock func(), err error) {
	dir := f.Dir
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return nil, err
	}
	unlockAll, err := filelock.Existing(filepath.Dir(dir), filelock.Shared)
	if err != nil {
		return nil, err
	}
	defer unlockAll()
	for {
		mkdirErr := os.Mkdir(dir, 0o700)
		if mkdirErr != nil && !errors.Is(mkdirErr, fs.ErrExist) {
			return nil, mkdirErr
		}
		release, err := filelock.Existing(dir, filelock.Exclusive)
		if errors.Is(err, fs.ErrNotExist) {
			continue // gc has just removed the jail.
		}
		if err != nil || mkdirErr == nil {
			return release, err
		}
		err = os.RemoveAll(dir)
		release()
		if err != nil {
			return nil, err
		}
	}
}

// Abandoned visits each sandbox whose owner has died, while no new sandbox can take its name. The footprint contains only
// what follows from that name: the container's cgroup may belong to another container by now, and containerd cleans it up.
func Abandoned(node settings.Node, visit func(Footprint) error) error {
	unlockAll, err := filelock.Existing(jailsDir(node), filelock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		unlockAll = func() {}
	} else if err != nil {
		return err
	}
	names, err := allNames(node)
	type lockedJail struct {
		Footprint
		unlock func()
	}
	var jailed []lockedJail
	for _, name := range names {
		f := footprintOf(node, name)
		record, readErr := readRecord(f.Record)
		if readErr == nil && record.Status != Lost {
			continue // The owner is alive, and may use another state directory.
		}
		if errors.Is(readErr, stored.ErrVersion) {
			err = errors.Join(err, readErr) // Another release may lock its jails differently.
			continue
		}
		switch unlock, lockErr := filelock.Existing(f.Dir, filelock.IfFree); {
		case lockErr == nil:
			jailed = append(jailed, lockedJail{f, unlock})
		case errors.Is(lockErr, fs.ErrNotExist) && readErr == nil:
			err = errors.Join(err, visit(f))
		}
	}
	unlockAll() // Starts must not wait while large files are deleted.
	for _, jail := range jailed {
		err = errors.Join(err, visit(jail.Footprint))
		jail.unlock() // Its container may be waiting to start again.
	}
	return err
}

// allNames lists the sandboxes that have a jail or a record, and nothing else that shares those directories.
func allNames(node settings.Node) (names []string, err error) {
	isName := regexp.MustCompile(`^.{1,12}-[0-9a-f]{12}$`).MatchString
	for _, dir := range []string{jailsDir(node), recordsDir(node)} {
		entries, listErr := os.ReadDir(dir)
		if !errors.Is(listErr, fs.ErrNotExist) {
			err = errors.Join(err, listErr)
		}
		for _, entry := range entries {
			if name := strings.TrimSuffix(entry.Name(), ".json"); isName(name) && entry.Type()&fs.ModeSymlink == 0 {
				names = append(names, name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// KillVMM kills an abandoned sandbox's VMM, if it still runs. The uid distinguishes it from a later process with the same PID.
func (f Footprint) KillVMM() {
	if r, err := readRecord(f.Record); err == nil && r.VMMPID > 0 {
		killIf(r.VMMPID, func(uid int) bool { return uid == cmp.Or(r.Users, users.Set(r.ShimPID)).UID(users.VMM) })
	}
}
