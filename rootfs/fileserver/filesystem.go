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
	nodes       int
	descriptors int // applies to the cache, and again to files that have lost their last name
	watches     int
	carried     int64 // bytes of files without a name, in a saved state
}

// filesystem is a root that lists the shares, and the shares. One lock guards all of it, and is dropped only to move
// data: a metadata call on the host takes far less time than its journey from the guest.
//
// The guest's kernel reports only the first open of a file, and closes in batches, which saves two round trips for most
// files. So requests name nodes, and there are no handles.
type filesystem struct {
	fuse.RawFileSystem // answers ENOSYS to the rest

	fdDir  string // where this process sees its descriptors
	limits limits
	stir   func() // hears of each piece of work

	mu               sync.Mutex
	hello            []byte           // the guest's INIT
	extended         bool             // it offers fuselink.Extensions
	seed             [16]byte         // of the positions in listings
	shares           map[string]*node // by the guest's names for them
	byID             map[uint64]*node
	byKey            map[identity]*node
	lastID           uint64
	numbers          numbering
	cached           list.List // of nodes with a descriptor, least recently used first
	borrowed         []int     // descriptors to close when the request ends
	orphans          int
	open             int // descriptors that are held whileOpen
	lockFiles, spans int
	gathered         int // bytes of unfinished appends
	listings         []*listing
	watcher          watcher
	expired          recentNames
	tell             func([]byte) // sends notices, and may wait for the guest
	outbox           []byte       // see post

	exports  []*exported // in the order of their mounts
	policy   *guard      // nil while nothing is protected
	hiding   *hiding     // nil while the policy hides nothing
	releases releases
	denials  chan share.Denial // takes what it has room for
}

// exported is what the nodes of one share have in common.
type exported struct {
	share.Share
	// realSource and realTarget are Source and Target as paths without links.
	realSource, realTarget string

	// known is the guest's name for it. After a restore that is the saved one, and Name is only the shim's.
	known string

	top     *node
	overlay bool
	since   time.Time
	nested  *guard // for the read-only binds that show a part of this share, or nil
	covers  covers
}

func newFilesystem(fdDir string, l limits) *filesystem {
	fs := &filesystem{
		RawFileSystem: fuse.NewDefaultRawFileSystem(),
		fdDir:         fdDir,
		limits:        l,
		shares:        map[string]*node{},
		byID:          map[uint64]*node{},
		byKey:         map[identity]*node{},
		lastID:        fuse.FUSE_ROOT_ID,
		numbers:       numbering{devices: map[uint64]uint64{}},
		watcher:       newWatcher(),
		releases:      releases{},
		tell:          func([]byte) {},
		stir:          func() {},
	}
	fillRandom(fs.seed[:])
	return fs
}

// offer is a share that is not served yet.
type offer struct {
	share.Share
	realSource string
	fd         int
}

// configure adds shares and replaces the rules in one step. A pod's guest is already running, and must not
// reach a new share before all that restricts it is there.
func (fs *filesystem) configure(offers []offer, rules share.Rules) error {
	fs.mu.Lock()
	defer fs.unlock()
	for _, o := range offers {
		if err := fs.export(o); err != nil {
			return fmt.Errorf("share %s: %w", o.Name, err)
		}
	}
	fs.hide(rules.Hide)
	fs.protect(rules.Protect)
	return nil
}

// export adds a share, and takes over its descriptor. The caller holds the lock.
func (fs *filesystem) export(o offer) error {
	var disk unix.Statfs_t
	st, err := statFD(o.fd)
	if err := errors.Join(err, unix.Fstatfs(o.fd, &disk)); err != nil {
		return err
	}
	if kind := st.Mode & unix.S_IFMT; kind != unix.S_IFDIR && kind != unix.S_IFREG {
		return errors.New("it is neither a directory nor a regular file")
	}
	from := &exported{
		Share: o.Share, realSource: o.realSource, known: o.Name, overlay: disk.Type == unix.OVERLAYFS_SUPER_MAGIC, since: time.Now(),
	}
	n := fs.newNode(from.identify(st))
	n.fd, n.hold = o.fd, forShare
	fs.shares[o.Name], from.top = n, n
	fs.mount(from)
	fs.watch(n)
	return nil
}

// withdraw closes all that the server has of a share, whatever the guest still refers to.
func (fs *filesystem) withdraw(name string) {
	fs.mu.Lock()
	defer fs.unlock()
	i := slices.IndexFunc(fs.exports, func(e *exported) bool { return e.Name == name })
	if i < 0 {
		return
	}
	top, known := fs.exports[i].top, fs.exports[i].known
	delete(fs.shares, known)
	fs.unmount(top.key.share)
	top.holds = 0
	fs.cache(top, top.fd)
	for _, n := range fs.byID {
		if n.key.share == top.key.share {
			n.lookups = 0
			fs.collect(n)
		}
	}
	// The guest then frees its cache of the share.
	var b notices
	b.name(fuse.FUSE_ROOT_ID, known, 0)
	go fs.tell(b.encode())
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

// withFD also finds the node's descriptor, which is valid until the request ends.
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

// path names the very file that fd refers to, even if that is a symbolic link.
func (fs *filesystem) path(fd int) string { return fs.fdDir + strconv.Itoa(fd) }

// fillRandom spares each start the initialization of crypto/rand. The call does not fail for so few bytes.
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
	case errno == unix.ENOSYS: // The guest would stop sending that request for every share.
		return fuse.ENOTSUP
	}
	return fuse.Status(errno)
}
