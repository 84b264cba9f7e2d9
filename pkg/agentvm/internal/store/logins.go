package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"

	helpers "github.com/docker/docker-credential-helpers/client"
	helperprotocol "github.com/docker/docker-credential-helpers/credentials"
	"golang.org/x/sys/unix"
	"oras.land/oras-go/v2/registry/remote/credentials"
)

// logins finds the credentials that `docker login` has stored.
type logins struct {
	mu  sync.Mutex
	err error // guarded by mu
}

// find returns no credentials if they cannot be read, because a public image needs none. failure then gives the reason.
func (l *logins) find(ctx context.Context, host string) (name, secret string) {
	name, secret, err := readLogin(ctx, credentials.ServerAddressFromHostname(host))
	if err != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.err = fmt.Errorf("the Docker credentials for %s could not be read: %w", host, err)
	}
	return name, secret
}

func (l *logins) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.err
}

// readLogin returns an identity token as a secret without a name, which is how containerd takes it.
func readLogin(ctx context.Context, server string) (name, secret string, err error) {
	account, err := invokingUser()
	if err != nil {
		return "", "", err
	}
	path := filepath.Join(cmp.Or(os.Getenv("DOCKER_CONFIG"), filepath.Join(account.home, ".docker")), "config.json")
	content, err := account.readFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", "", nil
	} else if err != nil {
		return "", "", err
	}
	var config struct {
		CredsStore  string
		CredHelpers map[string]string
	}
	if err := json.Unmarshal(content, &config); err != nil {
		return "", "", fmt.Errorf("%s: %w", path, err)
	}
	if helper := cmp.Or(config.CredHelpers[server], config.CredsStore); helper != "" {
		return account.askHelper(ctx, "docker-credential-"+helper, server)
	}
	file, err := credentials.NewMemoryStoreFromDockerConfig(content)
	if err != nil {
		return "", "", err
	}
	host, _, _ := strings.Cut(strings.TrimPrefix(server, "https://"), "/") // Docker Hub's server is a URL.
	login, err := file.Get(ctx, host)
	if login.RefreshToken != "" {
		return "", login.RefreshToken, err
	}
	return login.Username, login.Password, err
}

// account is the user whose credentials apply.
type account struct {
	home string
	// credential is nil if the user is the one that this process runs as.
	credential *syscall.Credential
}

// invokingUser returns the user who ran sudo, or else the current user.
func invokingUser() (account, error) {
	id := os.Getenv("SUDO_UID")
	if id == "" || id == "0" {
		return account{home: cmp.Or(os.Getenv("HOME"), "/root")}, nil
	}
	found, err := user.LookupId(id)
	if err != nil {
		return account{}, fmt.Errorf("find the user who ran sudo: %w", err)
	}
	uid, uidErr := strconv.ParseUint(found.Uid, 10, 32)
	gid, gidErr := strconv.ParseUint(found.Gid, 10, 32)
	return account{found.HomeDir, &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, errors.Join(uidErr, gidErr)
}

// readFile reads only a regular file that the user owns. The user chooses where the path leads, and this process is root.
func (a account) readFile(path string) ([]byte, error) {
	// O_PATH neither blocks on a FIFO nor opens a device.
	found, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer found.Close() //nolint:errcheck // It is only a path.
	info, err := found.Stat()
	if err != nil {
		return nil, err
	}
	uid := uint32(os.Geteuid())
	if a.credential != nil {
		uid = a.credential.Uid
	}
	if !info.Mode().IsRegular() || info.Sys().(*syscall.Stat_t).Uid != uid {
		return nil, fmt.Errorf("%s is not a regular file that the user %d owns", path, uid)
	}
	f, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", found.Fd()), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close() //nolint:errcheck // It is only read.
	// The file is read only up to its size, which is zero for the files of /proc that belong to the user.
	return io.ReadAll(io.LimitReader(meteredReader{f, &budget{what: path, limit: maxDocument}}, info.Size()))
}

// helperEnv keeps root's secrets from a helper that runs as another user.
func (a account) helperEnv() []string {
	env := []string{"HOME=" + a.home}
	if a.credential == nil {
		return append(os.Environ(), env...)
	}
	for _, name := range []string{
		"PATH", "LANG", "LC_ALL", "TERM", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "GNUPGHOME", "PASSWORD_STORE_DIR",
	} {
		if value, ok := os.LookupEnv(name); ok {
			env = append(env, name+"="+value)
		}
	}
	return env
}

// askHelper runs a credential helper as the user, who chose the program and owns the keys that it reads.
func (a account) askHelper(ctx context.Context, program, server string) (name, secret string, err error) {
	login, err := helpers.Get(func(args ...string) helpers.Program {
		cmd := exec.CommandContext(ctx, program, args...)
		cmd.Env, cmd.SysProcAttr = a.helperEnv(), &syscall.SysProcAttr{Credential: a.credential}
		return helperCommand{cmd}
	}, server)
	switch {
	case helperprotocol.IsErrCredentialsNotFound(err):
		return "", "", nil
	case err != nil:
		return "", "", fmt.Errorf("%s: %w", program, err)
	case login.Username == "<token>":
		return "", login.Secret, nil
	}
	return login.Username, login.Secret, nil
}

// helperCommand implements helpers.Program.
type helperCommand struct{ *exec.Cmd }

func (c helperCommand) Input(r io.Reader) { c.Stdin = r }
