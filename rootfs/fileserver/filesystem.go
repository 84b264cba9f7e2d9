package fileserver

import (
	"container/list"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// limits bound what a guest can make the server hold.
type limits struct {
	nodes        int
	descriptors  int // applies to the cache, and separately to files that have lost their last name
	watches      int
	unnamedBytes int64 // the total size of the unnamed files in a saved state
}

// filesystem serves the shares, below a root directory that lists them. One lock guards all state, and is released only to move
// file data: a metadata call on the host takes far less time than the request's round trip.
//
// The guest's kernel reports only the first open of a file, and reports closes in batches, which saves two round trips for most
// files. Requests therefore name nodes, and there are no file handles.
type filesystem struct {
	fuse.RawFileSystem // answers ENOSYS to the rest

	fdDir    string // the directory in which this process sees its descriptors
	limits   limits
	noteWork func() // called for each request, event and control message
	// immutable is set if the shares are images.
	immutable bool

	// The fields below are guarded by mu.
	mu                    sync.Mutex
	initRequest           []byte           // the guest's INIT request
	extended              bool             // the INIT request offers fuselink.Extensions
	advancing             bool             // the INIT request asks for answers in advance
	seed                  [16]byte         // the hash seed for positions in listings
	shares                map[string]*node // the top node of each share, by the name that the guest uses
	byID                  map[uint64]*node
	byKey                 map[nodeKey]*node
	lastID                uint64
	numbers               inodeNumbers
	cached                list.List // nodes with an evictable descriptor, least recently used first
	borrowed              []int     // descriptors to close when the request ends
	orphans               int
	open                  int // descriptors that are held whileOpen
	lockFiles, rangeLocks int
	pendingBytes          int // bytes of unfinished appends
	listings              []*listing
	watcher               watcher
	expired               []expiredName // see noteExpired
	sendNotices           func([]byte)  // may block until the guest reads
	outbox                []byte        // messages queued by post
	generation            uint32        // the generation of every node; see newImageFilesystem
	pinned                int           // see imageNode.pinned

	exports       []*servedShare // in mount order
	policy        *guard         // nil while nothing is protected
	hider         *hider         // nil while the policy hides nothing
	draftReleases map[inode]draftRelease
	denials       chan share.Denial // a denial is dropped if the channel is full
}

// servedShare is the state that all nodes of one share have in common.
type servedShare struct {
	share.Share
	// realSource and realTarget are Source and Target with symbolic links resolved.
	realSource, realTarget string

	// guestName is the name that the guest uses. After a restore it is the saved name, and only the shim uses Name.
	guestName string

	top     *node
	overlay bool
	since   time.Time
	overlap *guard // guards the parts of this share that are also mounted read-only, or nil
	covers  covers
	// unmatchedLinks lists, by file size, an image's restored hard-linked nodes whose inode on the host is not known yet.
	unmatchedLinks map[uint64][]uint64
}

func newFilesystem(fdDir string, l limits) *filesystem {
	fs := newUnwatchedFilesystem(fdDir, l)
	fs.watcher = newWatcher()
	return fs
}

func newUnwatchedFilesystem(fdDir string, l limits) *filesystem {
	fs := &filesystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		fdDir:         fdDir,
		limits:        l,
		shares:        map[string]*node{},
		byID:          map[uint64]*node{},
		byKey:         map[nodeKey]*node{},
		lastID:        fuse.FUSE_ROOT_ID,
		numbers:       inodeNumbers{devices: map[uint64]uint64{}},
		draftReleases: map[inode]draftRelease{},
		sendNotices:   func([]byte) {},
		noteWork:      func() {},
	}
	fillRandom(fs.seed[:])
	return fs
}

// pendingShare is a share that has been received but is not served yet.
type pendingShare struct {
	share.Share
	realSource string
	fd         int
}

// configure adds shares and replaces the rules in one step. A pod's guest is already running, and must not reach a new share
// before its restrictions apply.
func (fs *filesystem) configure(pending []pendingShare, rules share.Rules) error {
	fs.mu.Lock()
	defer fs.unlock()
	for _, o := range pending {
		if err := fs.export(o); err != nil {
			return fmt.Errorf("share %s: %w", o.Name, err)
		}
	}
	fs.hide(rules.Hide)
	fs.protect(rules.Protect)
	return nil
}

// export adds a share, and takes over its descriptor. The caller holds the lock.
func (fs *filesystem) export(o pendingShare) error {
	var disk unix.Statfs_t
	st, err := statFD(o.fd)
	if err := errors.Join(err, unix.Fstatfs(o.fd, &disk)); err != nil {
		return err
	}
	if kind := st.Mode & unix.S_IFMT; kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return errors.New("it is neither a directory nor a regular file")
	}
	from := &servedShare{
		Share: o.Share, realSource: o.realSource, guestName: o.Name, overlay: disk.Type == unix.OVERLAYFS_SUPER_MAGIC, since: time.Now(),
	}
	n := fs.newNode(from.keyOf(st))
	n.fd, n.fdReason = o.fd, forShare
	fs.shares[o.Name], from.top = n, n
	fs.mount(from)
	fs.watch(n)
	return nil
}

// withdraw removes a share and closes its descriptors, even if the guest still refers to its files.
func (fs *filesystem) withdraw(name string) {
	fs.mu.Lock()
	defer fs.unlock()
	i := slices.IndexFunc(fs.exports, func(e *servedShare) bool { return e.Name == name })
	if i < 0 {
		return
	}
	top, known := fs.exports[i].top, fs.exports[i].guestName
	delete(fs.shares, known)
	fs.unmount(top.key.share)
	top.holds = 0
	fs.cache(top, top.fd)
	for _, n := range fs.byID {
		if n.key.share == top.key.share {
			n.lookups = 0
			fs.unpin(n)
			fs.freeIfUnused(n)
		}
	}
	// The guest then frees its cache of the share.
	var b notices
	b.name(fuse.FUSE_ROOT_ID, known, 0)
	go fs.sendNotices(b.encode())
}

// with runs a request on a node, under the lock.
func (fs *filesystem) with(id uint64, request func(n *node) error) fuse.Status {
	return toStatus(awaitDrafts(func() error {
		fs.mu.Lock()
		defer fs.unlock()
		n, err := fs.node(id)
		if err != nil {
			return err
		}
		return request(n)
	}))
}

// withFD is like with, and also passes the node's descriptor, which is valid until the request ends.
func (fs *filesystem) withFD(id uint64, request func(n *node, fd int) error) fuse.Status {
	return fs.with(id, func(n *node) error {
		fd, err := fs.descriptor(n)
		if err != nil {
			return err
		}
		return request(n, fd)
	})
}

// withEntry runs a request on a name in a directory.
func (fs *filesystem) withEntry(id uint64, name string, request func(dir *node, dirFD int) error) fuse.Status {
	if !validName(name) {
		return fuse.EINVAL
	}
	return fs.withFD(id, func(dir *node, dirFD int) error {
		if !dir.isDir() {
			return unix.ENOTDIR
		}
		return request(dir, dirFD)
	})
}

func (fs *filesystem) node(id uint64) (*node, error) {
	if id == fuse.FUSE_ROOT_ID {
		return nil, unix.EPERM
	}
	if n := fs.byID[id]; n != nil {
		return n, nil
	}
	return nil, unix.ESTALE
}

func (fs *filesystem) unlock() {
	fs.trimDescriptors()
	fs.mu.Unlock()
}

// path returns a path to the very file that fd refers to, even if that file is a symbolic link.
func (fs *filesystem) path(fd int) string { return fs.fdDir + strconv.Itoa(fd) }

// fillRandom avoids the start-up cost of crypto/rand. getrandom does not fail for so few bytes.
func fillRandom(buf []byte) { _, _ = unix.Getrandom(buf, 0) }

func validName(name string) bool {
	return name != "" && name != "." && name != ".." && !strings.ContainsAny(name, "/\x00")
}

func toStatus(err error) fuse.Status {
	errno, ok := errors.AsType[unix.Errno](err)
	switch {
	case err == nil:
		return fuse.OK
	case !ok:
		return fuse.EIO
	case errno == unix.ENOSYS: // After ENOSYS, the guest would stop sending this kind of request for every share.
		return fuse.ENOTSUP
	}
	return fuse.Status(errno)
}
