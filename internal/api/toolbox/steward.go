// Package toolbox is the program that works inside a sandbox for package sandboxes, and the protocol between them.
// It is the sandbox's first process, and each operation is one more exec of it. It guards nothing: the host takes
// all that it says as hostile.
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

// The steward's modes, which are its first argument.
const (
	// Init is the sandbox's first process.
	Init = "init"
	// Serve answers one Request.
	Serve = "serve"
	// Terminal becomes the program in the Request that is its second argument.
	Terminal = "terminal"

	modeReap  = "reap"
	modeDrain = "drain"
)

// self still works when the program's file is a memfd.
const self = "/proc/self/exe"

// Main returns the exit status.
func Main(args []string) int {
	err := errors.New("only `agentvm serve` runs this, inside a sandbox")
	switch args = append(args, "", ""); args[0] {
	case Init:
		err = moveToMemory()
	case modeReap:
		err = reap()
	case modeDrain:
		err = drain()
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

// call is one request, on its way to a reply.
type call struct {
	Request
	account account
	// then follows the reply.
	then func() error
}

var operations = map[Op]func(*call) (Reply, error){
	OpReady: (*call).ready, OpForked: (*call).forked,
	OpWrite: (*call).write, OpRead: (*call).read, OpStat: (*call).stat, OpList: (*call).list, OpDelete: (*call).remove,
	OpCode: (*call).runCode, OpInterrupt: (*call).interrupt,
	OpRun: (*call).run, OpStart: (*call).start, opSupervise: (*call).supervise, OpGet: (*call).ask, OpKill: (*call).ask,
	OpDial: (*call).dial,
}

func serve() error {
	var c call
	if err := readMessage(os.Stdin, &c.Request); err != nil {
		return err
	}
	var reply Reply
	err := c.prepare()
	if operation := operations[c.Op]; err == nil && operation == nil {
		err = fmt.Errorf("its steward does not know the operation %q: save its template again", c.Op)
	} else if err == nil {
		reply, err = operation(&c)
		if slices.Contains([]Op{OpForked, OpWrite, OpDelete, OpCode, OpRun, OpStart}, c.Op) {
			c.syncDisk()
		}
	}
	if err != nil {
		reply, c.then = Reply{Failure: &Failure{Message: err.Error()}}, nil
		errors.As(err, &reply.Failure)
	}
	if err = WriteMessage(os.Stdout, reply); c.then != nil {
		return errors.Join(err, c.then())
	}
	return err
}

// prepare makes the directories each time, since the user may have removed them.
func (c *call) prepare() (err error) {
	if c.Version != Version {
		return fmt.Errorf("its steward speaks version %d, and the server %d: save its template again", Version, c.Version)
	}
	// Whatever is started from here is killed for memory before the first process is, which would end the sandbox.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("500"), 0)
	if c.account, err = lookUp(c.User); err != nil {
		return err
	}
	return errors.Join(c.account.makeDir(c.DataDir), c.account.makeDir(c.StateDir))
}

// syncDisk lets what a request has written survive the death of the VM. If other processes keep the disk busy, it gives up
// after the grace time.
func (c *call) syncDisk() {
	synced := make(chan struct{})
	go func() {
		defer close(synced)
		if dir, err := os.Open(c.DataDir); err == nil {
			_, _ = unix.Syncfs(int(dir.Fd())), dir.Close() // A program that cares has called fsync, and been told.
		}
	}()
	select {
	case <-synced:
	case <-time.After(c.Grace):
	}
}

// socket is an abstract address, so binding it is a lock, and nothing stale is left.
func (c *call) socket(name string) string { return "@" + c.StateDir + "/" + name }

// onSignal runs cleanUp and exits if one of the signals comes.
func onSignal(cleanUp func(), signals ...os.Signal) {
	came := make(chan os.Signal, 1)
	signal.Notify(came, signals...)
	go func() {
		sig := <-came
		cleanUp()
		os.Exit(128 + int(sig.(syscall.Signal)))
	}()
}

// detached returns a steward that outlives this one.
func detached(mode string) *exec.Cmd {
	return &exec.Cmd{Path: self, Args: []string{processName, mode}, Dir: "/", SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
}

// drain reads its standard input to the end.
func drain() error {
	_, err := io.Copy(io.Discard, os.Stdin)
	return err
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
	if err := errors.Join(c.account.own(os.Stdin), c.account.become()); err != nil {
		return err
	}
	return fmt.Errorf("%s: %w", c.Argv[0], syscall.Exec(program, c.Argv, os.Environ()))
}
