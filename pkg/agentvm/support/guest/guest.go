// Package guest is the part of package agentvm that runs inside a sandbox, in the program agentvm-toolbox. It is exported only
// for that program, and may change in any release.
//
// Its command line is MODE USER PATH [ARG...]. It reports a failure on its standard error and in its exit status.
package guest

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"syscall"

	"github.com/agentvm/agentvm/internal/api/toolbox"
	"github.com/agentvm/agentvm/pkg/agentvm/internal/tartree"
)

// The modes.
const (
	// Prepare waits for the init process, and creates the directory PATH if it is missing.
	Prepare = "prepare"
	// Probe does nothing. Its success shows that the sandbox can still start a process.
	Probe = "probe"
	// Exec runs a command in the directory PATH, and passes signals on to it.
	Exec = "exec"
	// ExecInTerminal replaces itself with the command, which so controls the terminal.
	ExecInTerminal = "exec-in-terminal"
	// Pack writes PATH to the standard output, and Unpack reads it from the standard input.
	Pack   = "pack"
	Unpack = "unpack"
)

// The exit statuses of a failure, which are those of a shell.
const (
	StatusFailed   = 126
	StatusNotFound = 127
)

// KillSignal makes Exec kill its command and all descendants. It is ignored while the program starts, so the sender repeats it.
const KillSignal = syscall.SIGPWR

// request is a parsed command line.
type request struct {
	user toolbox.Account
	path string
	args []string
}

var modes = map[string]func(request) error{Prepare: prepare, Exec: supervise, ExecInTerminal: replace, Pack: pack, Unpack: unpack}

// Main returns the exit status. It leaves the modes that are not its own to the API's toolbox.
func Main(args []string) int {
	if len(args) > 0 && args[0] == Probe {
		return 0
	}
	if len(args) < 3 || modes[args[0]] == nil {
		return toolbox.Main(args)
	}
	toolbox.RaiseOOMScore()
	user, err := toolbox.LookUp(args[1])
	if err == nil {
		err = modes[args[0]](request{user, args[2], args[3:]})
	}
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	fmt.Fprintln(os.Stderr, err)
	if errors.Is(err, fs.ErrNotExist) || isUnknownCommand(err) {
		return StatusNotFound
	}
	return StatusFailed
}

func prepare(r request) error {
	toolbox.AwaitInit()
	if _, err := os.Stat(r.path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return r.user.MakeDir(r.path)
}

func pack(r request) error {
	out := bufio.NewWriterSize(os.Stdout, 64<<10)
	if err := tartree.Pack(out, r.path); err != nil {
		return err
	}
	return out.Flush()
}

func unpack(r request) error {
	syscall.Umask(0) // The copy keeps the permissions that it has on the host.
	options := tartree.Options{Limit: math.MaxInt64, TrustLinks: true}
	if c := r.user.Credential; c != nil {
		options.Owner = &tartree.Owner{UID: int(c.Uid), GID: int(c.Gid)}
	}
	return tartree.Unpack(bufio.NewReaderSize(os.Stdin, 64<<10), r.path, options)
}
