package podvolumes

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/rootfs/share"
)

const (
	// checkEvery is how often each volume is polled with readlink. inotify would use one of root's 128 instances for each pod.
	checkEvery = 250 * time.Millisecond
	// partSize leaves room in a call for one more file, which Kubernetes limits to 1 MiB.
	partSize = 1 << 20
)

var projections = []string{"kubernetes.io~configmap", "kubernetes.io~secret", "kubernetes.io~projected", "kubernetes.io~downward-api"}

// isProjection reports whether kubelet writes a volume's files itself, one whole version at a time.
func isProjection(dir string) bool {
	return slices.Contains(projections, filepath.Base(filepath.Dir(dir))) && currentVersion(dir) != ""
}

func currentVersion(dir string) string {
	version, _ := os.Readlink(filepath.Join(dir, wire.CurrentVersion)) // The link is removed with the pod.
	return version
}

// projection is a volume that kubelet writes, and that is copied into the guest.
type projection struct {
	name, dir string
	owners    *share.Owners

	mu     sync.Mutex // guards the fields below, and is held while a version is sent
	filter filter
	sent   string // the node's name for the version that was sent last
	// resent counts how often a version was sent again because the filter had changed.
	resent int
}

// follow copies a volume to the guest after each change. On a share, a program that watches the volume would see no change.
func (s *Set) follow(p *projection) {
	ticker := time.NewTicker(checkEvery)
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-s.life.Done():
			return
		case <-ticker.C:
		}
		err := s.update(s.life, p)
		if err != nil && !failing && s.life.Err() == nil {
			log.L.WithError(err).Warnf("the guest's copy of %s is out of date", p.dir)
		}
		failing = err != nil
	}
}

// update sends a volume if its version or its filter has changed. targets adds to the paths at which it is mounted.
func (s *Set) update(ctx context.Context, p *projection, targets ...string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	f := filter{hide: s.hidden(), targets: slices.Clip(p.filter.targets), covers: p.filter.covers}
	for _, target := range targets {
		if target != "" && !slices.Contains(f.targets, target) {
			f.targets = append(f.targets, target)
		}
	}
	sameFilter := slices.Equal(f.hide, p.filter.hide) && (len(f.hide) == 0 || len(f.targets) == len(p.filter.targets))
	if now := currentVersion(p.dir); p.sent != "" && (now == "" || now == p.sent && sameFilter) {
		p.filter = f
		return nil
	}
	version, files, err := readCurrent(p.dir)
	if err != nil {
		return err
	}
	inGuest := version
	if version == p.sent {
		p.resent++
		inGuest = fmt.Sprint(version, "-", p.resent)
	}
	if err := s.send(ctx, p, inGuest, f.apply(files)); err != nil {
		return err
	}
	p.filter, p.sent = f, version
	return nil
}

func (s *Set) send(ctx context.Context, p *projection, version string, files []*wire.File) error {
	part, size := &wire.MirrorRequest{Volume: p.name, Version: version}, 0
	for i, f := range files {
		f.Uid, f.Gid = p.owners.Map(f.Uid, f.Gid)
		part.Files, part.Last, size = append(part.Files, f), i == len(files)-1, size+len(f.Path)+len(f.Content)
		if part.Last || size >= partSize {
			if _, err := s.agent.Mirror(ctx, part); err != nil {
				return err
			}
			part.Files, size = nil, 0
		}
	}
	return nil
}

// readCurrent reads one whole version. It retries, because kubelet may replace and delete the version during the read.
func readCurrent(dir string) (version string, files []*wire.File, err error) {
	for range 10 {
		version = currentVersion(dir)
		if files, err = readVersion(dir, version); currentVersion(dir) == version {
			return version, files, err
		}
	}
	return "", nil, errors.New("it changes faster than it can be read")
}

func readVersion(dir, version string) (files []*wire.File, err error) {
	if version == "." || version == ".." || version != filepath.Base(version) {
		return nil, fmt.Errorf("its %s leads to %q, which is not in it", wire.CurrentVersion, version)
	}
	root, err := os.OpenRoot(filepath.Join(dir, version))
	if err != nil {
		return nil, err
	}
	defer root.Close() //nolint:errcheck // It is only a directory.
	err = fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.IsDir() && !entry.Type().IsRegular() {
			return err
		}
		info, err := root.Lstat(name)
		if err != nil {
			return err
		}
		st := info.Sys().(*syscall.Stat_t)
		f := &wire.File{Path: name, Mode: st.Mode, Uid: st.Uid, Gid: st.Gid}
		files = append(files, f)
		if !entry.IsDir() {
			f.Content, err = root.ReadFile(name)
		}
		return err
	})
	return files, err
}
