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
	"sync"
	"syscall"

	helpers "github.com/docker/docker-credential-helpers/client"
	helperprotocol "github.com/docker/docker-credential-helpers/credentials"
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
	content, err := os.ReadFile(path)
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
	file, err := credentials.NewFileStore(path)
	if err != nil {
		return "", "", err
	}
	login, err := file.Get(ctx, server)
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

// askHelper runs a credential helper as the user, who chose the program and owns the keys that it reads.
func (a account) askHelper(ctx context.Context, program, server string) (name, secret string, err error) {
	login, err := helpers.Get(func(args ...string) helpers.Program {
		cmd := exec.CommandContext(ctx, program, args...)
		cmd.Env, cmd.SysProcAttr = append(os.Environ(), "HOME="+a.home), &syscall.SysProcAttr{Credential: a.credential}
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
