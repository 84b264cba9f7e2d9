package gc

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

const (
	shimProgram   = "containerd-shim-agentvm-v2"
	podAnnotation = "io.kubernetes.cri.sandbox-id"

	// Node.Deadline stretches these timeouts under emulation. exitGrace lets a shim finish its clean-up before it is killed.
	exitGrace      = time.Second
	killTimeout    = 5 * time.Second
	requestTimeout = 2 * time.Second
)

type container struct{ namespace, id string }

// shim is a running shim. Its pidfd keeps a signal from reaching a later process with the same PID.
type shim struct {
	container
	pid, pidfd int
}

func (s shim) proc(file string) string { return fmt.Sprintf("/proc/%d/%s", s.pid, file) }

// orphanedShims kills each shim that has no container. The later sweep of sandboxes then removes the shim's files.
func (c *collector) orphanedShims() error {
	entries, err := os.ReadDir("/proc")
	var orphans []shim
	for _, entry := range entries {
		s, ok := openShim(entry.Name())
		if !ok {
			continue
		}
		defer unix.Close(s.pidfd) //nolint:errcheck // Nothing is buffered.
		if c.isOrphan(s) {
			orphans = append(orphans, s)
		}
	}
	graceEnd := time.Now().Add(c.node.Deadline(exitGrace))
	for _, s := range orphans {
		if !s.exitsWithin(time.Until(graceEnd)) && c.isOrphan(s) {
			err = errors.Join(err, c.removeShim(s))
		}
	}
	return err
}

func (c *collector) removeShim(s shim) error {
	links := s.hostLinks()
	// If a bundle with this name exists, either containerd will release the leases, or they belong to a newer task.
	var leases []string
	if _, err := os.Lstat(s.proc("cwd/../") + s.id); errors.Is(err, os.ErrNotExist) {
		leases = c.leasesOf(s.container)
	}
	err := c.collect(Leftover{Kind: Shim, Path: fmt.Sprint("/proc/", s.pid)}, func() error {
		socket := s.socket()
		if err := unix.PidfdSendSignal(s.pidfd, unix.SIGKILL, nil, 0); err != nil && err != unix.ESRCH {
			return fmt.Errorf("kill the shim of %s: %w", s.id, err)
		}
		if !s.exitsWithin(c.node.Deadline(killTimeout)) {
			return fmt.Errorf("the shim of %s, process %d, has not died of SIGKILL", s.id, s.pid)
		}
		removeDeadSocket(socket)
		return nil
	})
	if err != nil {
		return err
	}
	// The kernel removes the links with the shim's network namespace, once the VMM has exited too.
	for _, name := range links {
		c.found = append(c.found, Leftover{Kind: Link, Path: "/sys/class/net/" + name})
	}
	return c.collectLeases(s.container, leases)
}

// openShim opens the process of an entry in /proc, if it is a shim of this node. A shim in another PID or network namespace
// belongs to a nested node.
func openShim(entry string) (s shim, ok bool) {
	var err error
	if s.pid, err = strconv.Atoi(entry); err != nil {
		return s, false
	}
	if s.pidfd, err = unix.PidfdOpen(s.pid, 0); err != nil {
		return s, false
	}
	commandLine, _ := os.ReadFile(s.proc("cmdline")) // It may have exited.
	s.container, ok = parseShimCommand(string(commandLine))
	var owner unix.Stat_t
	ok = ok && unix.Stat(s.proc(""), &owner) == nil && int(owner.Uid) == os.Geteuid() &&
		isSameFile(s.proc("ns/pid"), "/proc/self/ns/pid") && isSameFile(s.proc("ns/net"), "/proc/self/ns/net")
	if !ok {
		_ = unix.Close(s.pidfd)
	}
	return s, ok
}

// parseShimCommand matches the command line that package launch gives the long-running shim.
func parseShimCommand(commandLine string) (c container, ok bool) {
	args := strings.Split(strings.TrimSuffix(commandLine, "\x00"), "\x00")
	if len(args) < 6 || filepath.Base(args[0]) != shimProgram || args[1] != "-namespace" || args[3] != "-id" || args[len(args)-1] != "serve" {
		return c, false
	}
	return container{namespace: args[2], id: args[4]}, true
}

func isSameFile(a, b string) bool {
	first, _ := os.Stat(a)
	second, _ := os.Stat(b)
	return os.SameFile(first, second) // It is false if either is missing.
}

func (s shim) exitsWithin(timeout time.Duration) bool {
	for end := time.Now().Add(timeout); ; {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(s.pidfd), Events: unix.POLLIN}}, int(max(time.Until(end).Milliseconds(), 0)))
		if err != unix.EINTR {
			return ready > 0
		}
	}
}

// isOrphan reports whether the shim's container is provably gone. containerd creates a container's record and bundle before
// the shim starts, and removes them after it exits. The bundle is the shim's working directory.
func (c *collector) isOrphan(s shim) bool {
	path, _ := os.Readlink(s.proc("cwd"))
	_, byName := os.Stat(s.proc("root") + path) // The bundle's real name might end in " (deleted)".
	bundleIsGone := strings.HasSuffix(path, " (deleted)") && errors.Is(byName, os.ErrNotExist)
	return (bundleIsGone || c.containerdLacks(s)) && !s.hasPodMembers()
}

// containerdLacks is true only if the containerd that started the shim answers that it has no such container.
func (c *collector) containerdLacks(s shim) bool {
	environment, _ := os.ReadFile(s.proc("environ"))
	_, rest, found := strings.Cut("\x00"+string(environment), "\x00GRPC_ADDRESS=")
	address, _, _ := strings.Cut(strings.TrimPrefix(rest, "unix://"), "\x00")
	if !found || c.unresponsive[address] || !isSameFile(address, s.proc("root")+address) {
		return false
	}
	conn, err := grpc.NewClient("unix://"+address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return false
	}
	defer conn.Close() //nolint:errcheck // The answer has been read.
	ctx, cancel := context.WithTimeout(namespaces.WithNamespace(context.Background(), s.namespace), c.node.Deadline(requestTimeout))
	defer cancel()
	_, err = containers.NewContainersClient(conn).Get(ctx, &containers.GetContainerRequest{ID: s.id})
	if status.Code(err) == codes.DeadlineExceeded {
		c.unresponsive[address] = true
	}
	return status.Code(err) == codes.NotFound
}

// hasPodMembers reports whether another bundle belongs to the shim's pod. A pod's shim runs until its last container is deleted.
func (s shim) hasPodMembers() bool {
	bundles := s.proc("cwd/../") // This path works even if the working directory has been removed.
	entries, err := os.ReadDir(bundles)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return true
	}
	return slices.ContainsFunc(entries, func(bundle os.DirEntry) bool {
		var spec struct{ Annotations map[string]string }
		content, _ := os.ReadFile(bundles + bundle.Name() + "/config.json")
		return bundle.Name() != s.id && json.Unmarshal(content, &spec) == nil && spec.Annotations[podAnnotation] == s.id
	})
}
