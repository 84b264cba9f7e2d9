// Package toolbox is the program that works inside a sandbox for the host, and the protocol that the API speaks with it.
// It is the sandbox's init process, and each operation is a new exec of the same program, so operations work in any image.
// It enforces nothing: the host treats all its replies as hostile.
package toolbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The modes. The program's first argument selects one.
const (
	// Init runs as the sandbox's init process.
	Init = "init"
	// Serve answers one Request.
	Serve = "serve"
	// Terminal replaces itself with the command in a Request, which is its second argument.
	Terminal = "terminal"

	modeReap  = "reap"
	modeDrain = "drain"
)

// self still works when the program's file is a memfd.
const self = "/proc/self/exe"

// Main runs the mode that args select, and returns the exit status.
func Main(args []string) int {
	err := errors.New("only agentvm runs this, inside a sandbox")
	switch args = append(args, "", ""); args[0] {
	case Init:
		err = moveToMemory()
	case modeReap:
		err = reap()
	case modeDrain:
		_, err = io.Copy(io.Discard, os.Stdin)
	case Serve:
		err = serve()
	case Terminal:
		err = terminal(args[1])
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, Program+":", err)
		return 127
	}
	return 0
}

// call is a request that is being served.
type call struct {
	Request
	account Account
	// afterReply, if it is set, runs once the reply has been sent.
	afterReply func() error
}

var operations = map[Op]func(*call) (Reply, error){
	OpReady: (*call).ready, OpForked: (*call).forked,
	OpWrite: (*call).write, OpRead: (*call).read, OpStat: (*call).stat, OpList: (*call).list, OpDelete: (*call).remove,
	OpCode: (*call).runCode, OpInterrupt: (*call).interrupt,
	OpRun: (*call).run, OpStart: (*call).start, opSupervise: (*call).supervise, OpGet: (*call).askSupervisor, OpKill: (*call).askSupervisor,
	OpDial: (*call).dial,
}

func serve() error {
	var c call
	if err := readMessage(os.Stdin, &c.Request); err != nil {
		return err
	}
	var reply Reply
	err := c.prepare()
	operation := operations[c.Op]
	if err == nil && operation == nil {
		err = fmt.Errorf("its toolbox does not know the operation %q: save its template again", c.Op)
	} else if err == nil {
		reply, err = operation(&c)
		if slices.Contains([]Op{OpForked, OpWrite, OpDelete, OpCode, OpRun, OpStart}, c.Op) {
			c.syncDisk()
		}
	}
	if err != nil {
		reply, c.afterReply = Reply{Failure: &Failure{Message: err.Error()}}, nil
		errors.As(err, &reply.Failure)
	}
	err = WriteMessage(os.Stdout, reply)
	if c.afterReply != nil {
		return errors.Join(err, c.afterReply())
	}
	return err
}

// prepare creates the directories for each request, since the user may have removed them.
func (c *call) prepare() (err error) {
	if c.Version != Version {
		return fmt.Errorf("its toolbox speaks version %d, and the server %d: save its template again", Version, c.Version)
	}
	RaiseOOMScore()
	if c.account, err = LookUp(c.User); err != nil {
		return err
	}
	return errors.Join(c.account.MakeDir(c.DataDir), c.account.MakeDir(c.StateDir))
}

// syncDisk lets what a request has written survive the death of the VM. If other processes keep the disk busy, it gives up
// after the grace time.
func (c *call) syncDisk() {
	synced := make(chan struct{})
	go func() {
		defer close(synced)
		if dir, err := os.Open(c.DataDir); err == nil {
			_, _ = unix.Syncfs(int(dir.Fd())), dir.Close() // A program that needs to know about errors calls fsync.
		}
	}()
	select {
	case <-synced:
	case <-time.After(c.Grace):
	}
}

// socket returns an abstract address. Binding it acts as a lock, and a dead process leaves no stale file.
func (c *call) socket(name string) string { return "@" + c.StateDir + "/" + name }

// onSignal runs cleanUp and exits when one of the signals arrives.
func onSignal(cleanUp func(), signals ...os.Signal) {
	received := make(chan os.Signal, 1)
	signal.Notify(received, signals...)
	go func() {
		sig := <-received
		cleanUp()
		os.Exit(128 + int(sig.(syscall.Signal)))
	}()
}

// detached returns the command for a toolbox process that outlives this process.
func detached(mode string) *exec.Cmd {
	return &exec.Cmd{Path: self, Args: []string{processName, mode}, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
}

func terminal(request string) error {
	var c call
	if err := json.Unmarshal([]byte(request), &c.Request); err != nil {
		return err
	}
	if err := c.prepare(); err != nil {
		return err
	}
	if len(c.Argv) == 0 {
		c.Argv = []string{"sh"}
		if _, err := exec.LookPath("bash"); err == nil {
			c.Argv = []string{"bash"}
		}
	}
	program, err := c.findProgram()
	if err != nil {
		return err
	}
	if err := errors.Join(c.account.Own(os.Stdin), c.account.Become()); err != nil {
		return err
	}
	return fmt.Errorf("%s: %w", c.Argv[0], syscall.Exec(program, c.Argv, os.Environ()))
}
