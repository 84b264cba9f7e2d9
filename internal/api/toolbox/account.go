package toolbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/moby/sys/user"
)

// Account is a user in the sandbox. A nil Credential means the user that the toolbox runs as.
type Account struct{ Credential *syscall.Credential }

// LookUp resolves USER[:GROUP], given by name or number, and sets HOME unless the image sets it.
func LookUp(spec string) (Account, error) {
	if spec == "" {
		return Account{}, nil
	}
	found, err := user.GetExecUserPath(spec, &user.ExecUser{Home: "/"}, "/etc/passwd", "/etc/group")
	if err != nil {
		return Account{}, fmt.Errorf("the image's user: %w", err)
	}
	credential := &syscall.Credential{Uid: uint32(found.Uid), Gid: uint32(found.Gid)}
	for _, group := range found.Sgids {
		credential.Groups = append(credential.Groups, uint32(group))
	}
	// The OCI runtime has set HOME for root.
	if home := os.Getenv("HOME"); home == "/root" || home == "/" || home == "" {
		err = os.Setenv("HOME", found.Home)
	}
	return Account{credential}, err
}

// MakeDir creates a directory if it is missing, and gives it to the user unless a user other than root owns it.
func (a Account) MakeDir(dir string) error {
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		err = os.MkdirAll(dir, 0o755)
	}
	if err != nil || a.Credential == nil || info != nil && info.Sys().(*syscall.Stat_t).Uid != 0 {
		return err
	}
	return os.Chown(dir, int(a.Credential.Uid), int(a.Credential.Gid))
}

// Own gives a file to the user.
func (a Account) Own(f *os.File) error {
	if a.Credential == nil {
		return nil
	}
	return f.Chown(int(a.Credential.Uid), -1)
}

// Become switches this process to the user, irreversibly.
func (a Account) Become() error {
	if a.Credential == nil {
		return nil
	}
	var groups []int
	for _, group := range a.Credential.Groups {
		groups = append(groups, int(group))
	}
	return errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(a.Credential.Gid)), syscall.Setuid(int(a.Credential.Uid)))
}
