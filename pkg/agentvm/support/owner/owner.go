// Package owner ends the sandboxes of package agentvm whose process has died. It is exported only for the agentvm command, and
// may change in any release.
//
// A process that runs sandboxes owns a directory STATE_DIR/owners/NAME, which holds the bundle and the disk of each sandbox. The
// process keeps that directory locked, so whoever else obtains the lock knows that the owner is dead. A watcher process waits
// for the lock. If the watcher has died too, as after a power loss, `agentvm gc` takes its place.
package owner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/sandbox"
	"github.com/agentvm/agentvm/internal/sandbox/snapshot"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/filelock"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/sys/version"
	"github.com/agentvm/agentvm/rootfs"
)

// WatchCommand is the subcommand of agentvm that must call Watch.
const WatchCommand = "sandbox-watch"

// Ready is the line that Watch prints once it has accepted its arguments.
const Ready = "ready\n"

func ownersDir(stateDir string) string { return filepath.Join(stateDir, "owners") }

// ImagesDir is where package agentvm keeps its images.
func ImagesDir(stateDir string) string { return filepath.Join(stateDir, "oci") }

// Claim creates and locks a directory for this process.
func Claim(stateDir string) (dir string, unlock func(), err error) {
	if err := stored.MakeDir(ownersDir(stateDir)); err != nil {
		return "", nil, err
	}
	for {
		if dir, err = os.MkdirTemp(ownersDir(stateDir), fmt.Sprint(os.Getpid(), "-")); err != nil {
			return "", nil, err
		}
		// Abandoned may remove the directory before it is locked.
		if unlock, err = filelock.Existing(dir, filelock.Exclusive); !errors.Is(err, fs.ErrNotExist) {
			return dir, unlock, err
		}
	}
}

// Watch waits until the owner of dir has died or has let go, and then removes what it has left. ownerVersion is the release
// that the owner was built with.
func Watch(dir, ownerVersion string, out io.Writer) error {
	if ownerVersion != version.Version {
		return fmt.Errorf("the program was built with agentvm %s, and %s is installed", ownerVersion, version.Version)
	}
	// The watcher must outlast a signal to all of a service's processes, and a log line on the pipe to its dead owner. Unlike
	// signal.Ignore, Notify is not inherited by the hooks.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	if _, err := io.WriteString(out, Ready); err != nil {
		return err
	}
	unlock, err := filelock.Existing(dir, filelock.Exclusive)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	return Remove(dir)
}

// Abandoned visits the directory of each dead owner, while holding its lock.
func Abandoned(stateDir string, visit func(dir string) error) error {
	entries, err := os.ReadDir(ownersDir(stateDir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		dir := filepath.Join(ownersDir(stateDir), entry.Name())
		if unlock, inUse := filelock.Existing(dir, filelock.IfFree); inUse == nil {
			err = errors.Join(err, visit(dir))
			unlock()
		}
	}
	return err
}

// Remove ends the sandboxes in an owner's directory, and deletes the directory. The caller holds its lock.
func Remove(dir string) error {
	if filepath.Dir(dir) != ownersDir(filepath.Dir(filepath.Dir(dir))) {
		return fmt.Errorf("%s is not the directory of an owner", dir)
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	failures := make([]error, len(entries))
	var removals sync.WaitGroup
	for i, entry := range entries {
		removals.Go(func() { failures[i] = RemoveBundle(filepath.Join(dir, entry.Name())) })
	}
	removals.Wait()
	return errors.Join(errors.Join(failures...), os.Remove(dir))
}

// RemoveBundle ends one sandbox if it still exists, and deletes its bundle with its disk. The bundle is named after the sandbox's ID.
func RemoveBundle(bundle string) error {
	_, err := sandbox.Recover(context.Background(), filepath.Base(bundle), bundle)
	if errors.Is(err, stored.ErrVersion) {
		return err
	} else if errors.Is(err, stored.ErrDamaged) {
		err = nil // A power loss has cut a file short.
	}
	// The bundle goes even if Recover has failed. Once it is gone, `agentvm gc` completes the clean-up from the sandbox's jail.
	if unmountErr := rootfs.UnmountIn(bundle, unix.MNT_DETACH); unmountErr != nil {
		return errors.Join(err, unmountErr)
	}
	return errors.Join(err, RemoveForkTemplate(bundle), os.RemoveAll(bundle))
}

// RemoveForkTemplate deletes the temporary template that a fork starts from, if it exists. Its name is the fork's ID.
func RemoveForkTemplate(bundle string) error {
	templates := snapshot.TemplatesOf(settings.Node{StateDir: filepath.Join(bundle, "../../..")})
	ref := stored.Ref{Name: filepath.Base(bundle)}
	if templates.CheckFree(ref) == nil {
		return nil
	}
	return templates.Remove(ref)
}
