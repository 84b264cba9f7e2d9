package enforcer

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
)

// guestDir is where the container finds the trust stores. /dev is always a tmpfs, so the mount leaves the image untouched.
const guestDir = "/dev/agentvm"

// bundlePaths are where distributions keep their roots.
var bundlePaths = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// bundleVariables each name a file that replaces a program's roots.
var bundleVariables = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "AWS_CA_BUNDLE",
	"CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", "DENO_CERT", "NODE_EXTRA_CA_CERTS",
}

// chromiumPolicies maps a browser's installation directory to its policy file, the only way to add roots for every user.
var chromiumPolicies = map[string]string{
	"/usr/lib/chromium":  "/etc/chromium/policies/managed/agentvm.json",
	"/opt/google/chrome": "/etc/opt/chrome/policies/managed/agentvm.json",
}

// Container describes a container to Provide.
type Container struct {
	ID string
	// Root is the container's mounted root filesystem. The container must not be running.
	Root string
	Env  []string
}

func trustDir(container string) string { return "trust/" + container }

// Provide writes the trust stores that a container needs, if any. It returns the read-only bind mounts to add, as a map from
// container paths to sources.
func (e *Enforcer) Provide(ctx context.Context, c Container) (mounts map[string]string, err error) {
	e.mu.Lock()
	gateway, trusted := e.gateway, e.trusted
	e.mu.Unlock()
	if !trusted || gateway == nil {
		return nil, nil
	}
	stores, err := call(ctx, gateway, "make the sandbox's CA", protocol.Trust, imageRoots(c))
	if err != nil {
		return nil, err
	}
	for name, content := range map[string][]byte{
		"ca.pem": stores.CA, "ca-bundle.pem": stores.Bundle, "truststore.p12": stores.PKCS12, "chromium.json": stores.Chromium,
	} {
		if _, err := e.write(trustDir(c.ID)+"/"+name, content); err != nil {
			return nil, err
		}
	}
	dir := filepath.Join(e.host.Dir, trustDir(c.ID))
	mounts = map[string]string{guestDir: dir}
	for browser, policy := range chromiumPolicies {
		if fd, err := openInRoot(c.Root, browser); err == nil {
			mounts[policy] = filepath.Join(dir, "chromium.json")
			_ = unix.Close(fd)
		}
	}
	return mounts, os.Chmod(dir, 0o755)
}

// Forget removes the files that Provide wrote for a container.
func (e *Enforcer) Forget(container string) error {
	return os.RemoveAll(filepath.Join(e.host.Dir, trustDir(container)))
}

// imageRoots returns the root certificates in the container's image, or the host's if the image contains none.
func imageRoots(c Container) (roots []byte) {
	first := func(root string, paths ...string) []byte {
		for _, path := range paths {
			if content := readInRoot(root, path); len(content) > 0 {
				return append(content, '\n')
			}
		}
		return nil
	}
	roots = first(c.Root, bundlePaths...)
	if roots == nil {
		roots = first("/", bundlePaths...)
	}
	read := slices.Clone(bundlePaths)
	for _, name := range bundleVariables {
		if path := getenv(c.Env, name); path != "" && !slices.Contains(read, path) {
			roots, read = append(roots, first(c.Root, path)...), append(read, path)
		}
	}
	return roots
}

func openInRoot(root, path string) (int, error) {
	rootFD, err := unix.Open(root, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(rootFD) //nolint:errcheck // It is only a path.
	return unix.Openat2(rootFD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS})
}

// readInRoot reads a regular file from an image, keeping symlinks inside root. It returns nil for any other kind of file.
func readInRoot(root, path string) []byte {
	const largestBundle = 1 << 20
	fd, err := openInRoot(root, path)
	if err != nil {
		return nil
	}
	defer unix.Close(fd) //nolint:errcheck // It is only a path.
	var st unix.Stat_t
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}
	f, err := os.Open(fmt.Sprintf("/proc/self/fd/%d", fd))
	if err != nil {
		return nil
	}
	defer f.Close() //nolint:errcheck // It is only read.
	content, _ := io.ReadAll(io.LimitReader(f, largestBundle))
	return content
}

func getenv(env []string, name string) (value string) {
	for _, pair := range env {
		if rest, ok := strings.CutPrefix(pair, name+"="); ok {
			value = rest
		}
	}
	return value
}

// Env adds to a process's environment the placeholders, and the variables that make programs trust the gateway.
func (e *Enforcer) Env(env []string) []string {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.trusted {
		return env
	}
	var ours []string
	for _, name := range bundleVariables {
		ours = append(ours, name+"="+guestDir+"/ca-bundle.pem")
	}
	ours = append(ours,
		"JAVA_TOOL_OPTIONS="+strings.TrimSpace(getenv(env, "JAVA_TOOL_OPTIONS")+" -Djavax.net.ssl.trustStore="+guestDir+"/truststore.p12"))
	replaced := map[string]bool{}
	for _, id := range slices.Sorted(maps.Keys(e.inUse)) {
		if placeholder := e.inUse[id]; strings.HasPrefix(placeholder, awsKeyPrefix) {
			ours = append(ours, "AWS_ACCESS_KEY_ID="+placeholder, "AWS_SECRET_ACCESS_KEY="+strings.Repeat("dummy", 8))
			replaced["AWS_SESSION_TOKEN"] = true
		} else {
			ours = append(ours, id+"="+placeholder)
		}
	}
	name := func(pair string) string { name, _, _ := strings.Cut(pair, "="); return name }
	for _, pair := range ours {
		replaced[name(pair)] = true
	}
	return append(slices.DeleteFunc(slices.Clone(env), func(pair string) bool { return replaced[name(pair)] }), ours...)
}

// ReadRoots concatenates the PEM files in a policy's trust list.
func ReadRoots(paths []string) (roots []byte, err error) {
	for _, path := range paths {
		content, err := os.ReadFile(path)
		if err == nil && !bytes.Contains(content, []byte("-----BEGIN CERTIFICATE-----")) {
			err = fmt.Errorf("%s has no certificate in PEM", path)
		}
		if err != nil {
			return nil, fmt.Errorf("read the roots to trust: %w", err)
		}
		roots = append(append(roots, bytes.TrimPrefix(content, []byte("\ufeff"))...), '\n')
	}
	return roots, nil
}
