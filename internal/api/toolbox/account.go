package toolbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/moby/sys/user"
)

// account is the image's user. Without a credential, it is whoever the steward runs as.
type account struct{ credential *syscall.Credential }

// lookUp reads USER[:GROUP], by name or number, and sets the variable HOME unless the image has.
func lookUp(spec string) (account, error) {
	if spec == "" {
		return account{}, nil
	}
	found, err := user.GetExecUserPath(spec, &user.ExecUser{Home: "/"}, "/etc/passwd", "/etc/group")
	if err != nil {
		return account{}, fmt.Errorf("the image's user: %w", err)
	}
	credential := &syscall.Credential{Uid: uint32(found.Uid), Gid: uint32(found.Gid)}
	for _, group := range found.Sgids {
		credential.Groups = append(credential.Groups, uint32(group))
	}
	// The OCI runtime has filled in root's.
	if home := os.Getenv("HOME"); home == "/root" || home == "/" || home == "" {
		err = os.Setenv("HOME", found.Home)
	}
	return account{credential}, err
}

// makeDir gives the directory to the user, unless the image has given it to somebody.
func (a account) makeDir(dir string) error {
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		err = os.MkdirAll(dir, 0o755)
	}
	if err != nil || a.credential == nil || info != nil && info.Sys().(*syscall.Stat_t).Uid != 0 {
		return err
	}
	return os.Chown(dir, int(a.credential.Uid), int(a.credential.Gid))
}

func (a account) own(f *os.File) error {
	if a.credential == nil {
		return nil
	}
	return f.Chown(int(a.credential.Uid), -1)
}

// become is for good.
func (a account) become() error {
	if a.credential == nil {
		return nil
	}
	var groups []int
	for _, group := range a.credential.Groups {
		groups = append(groups, int(group))
	}
	return errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(a.credential.Gid)), syscall.Setuid(int(a.credential.Uid)))
}
