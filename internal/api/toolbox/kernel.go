package toolbox

import (
	_ "embed" // for the bridge
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/agentvm/agentvm/internal/sys/tail"
)

//go:embed bridge.py
var bridgeSource []byte

const bridgeSocket = "bridge"

// bridgeRequest is sent to bridge.py as one line of JSON. The answer is a bridgeReply.
type bridgeRequest struct {
	Op                                  Op
	Code, Origin                        string
	Env                                 []string
	TimeoutSeconds, GraceSeconds        float64
	MaxOutput, MaxImages, MaxImageBytes int
}

type bridgeReply struct {
	Reply
	// Began is when the code started, by the clock that sets file times.
	Began int64
}

func (c *call) kernelDir() string { return filepath.Join(c.StateDir, "kernel") }

// startBridge creates the listening socket before the process, so that connections queue while Python starts.
func (c *call) startBridge() error {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: c.socket(bridgeSocket)})
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil // Another request has started the bridge.
	} else if err != nil {
		return err
	}
	defer listener.Close() //nolint:errcheck // The bridge has a copy.
	python, err := exec.LookPath("python3")
	if err != nil {
		if python, err = exec.LookPath("python"); err != nil {
			return fail(NoKernel, "it has no python3 on its PATH")
		}
	}
	script := filepath.Join(c.kernelDir(), "bridge.py")
	if err := errors.Join(os.MkdirAll(c.kernelDir(), 0o700), os.WriteFile(script, bridgeSource, 0o600)); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(c.kernelDir(), "log"))
	if err != nil {
		return err
	}
	socket, err := listener.File()
	if err != nil {
		return err
	}
	cmd := exec.Command(python, script, c.DataDir)
	cmd.Dir, cmd.Stderr, cmd.ExtraFiles, cmd.SysProcAttr = c.kernelDir(), log, []*os.File{socket}, &syscall.SysProcAttr{Setsid: true}
	return errors.Join(cmd.Start(), socket.Close(), log.Close())
}

func (c *call) askBridge(conn net.Conn) (reply bridgeReply, err error) {
	defer conn.Close() //nolint:errcheck // Nothing is buffered.
	if err := json.NewEncoder(conn).Encode(bridgeRequest{
		Op: c.Op, Code: c.Code, Origin: c.Origin, Env: os.Environ(), TimeoutSeconds: c.Timeout.Seconds(), GraceSeconds: c.Grace.Seconds(),
		MaxOutput: c.MaxOutput, MaxImages: MaxImages, MaxImageBytes: MaxImageBytes,
	}); err != nil {
		return reply, err
	}
	return reply, json.NewDecoder(conn).Decode(&reply)
}

func (c *call) runCode() (Reply, error) {
	if err := c.account.Become(); err != nil {
		return Reply{}, err
	}
	conn, err := net.Dial("unix", c.socket(bridgeSocket))
	if err != nil {
		if err := c.startBridge(); err != nil {
			return Reply{}, err
		}
		// Another request may have bound the socket, and be about to listen.
		for tries := 0; tries < 50 && err != nil; tries++ {
			if conn, err = net.Dial("unix", c.socket(bridgeSocket)); err != nil {
				time.Sleep(20 * time.Millisecond)
			}
		}
	}
	var answer bridgeReply
	if err == nil {
		answer, err = c.askBridge(conn)
	}
	if err != nil {
		return c.bridgeLost()
	}
	if answer.Began != 0 {
		c.walk(".", &answer.Reply, func(name string, info fs.FileInfo) bool {
			changed := info.Sys().(*syscall.Stat_t).Ctim
			return changed.Nano() >= answer.Began && !strings.Contains(name, "__pycache__/") && !c.describe(name, info).Uploaded
		})
	}
	return answer.Reply, nil
}

// bridgeLost explains a bridge that does not answer: either it was killed along with its kernel, or it could not start.
func (c *call) bridgeLost() (Reply, error) {
	// This file exists while the kernel has variables, and until the client has been told that they are lost.
	if os.Remove(filepath.Join(c.kernelDir(), "used")) == nil {
		return Reply{Outcome: Failed, Restarted: true, Exception: &Exception{Name: "KernelDied", Value: "the kernel was killed"}}, nil
	}
	stderr := tail.New()
	log, _ := os.ReadFile(filepath.Join(c.kernelDir(), "log")) // There may be none.
	_, _ = stderr.Write(log[max(0, len(log)-800):])
	return Reply{}, fmt.Errorf("the Python kernel did not start: %s", stderr)
}

func (c *call) interrupt() (Reply, error) {
	if conn, err := net.Dial("unix", c.socket(bridgeSocket)); err == nil {
		_, _ = c.askBridge(conn) // A bridge that has gone runs no code.
	}
	return Reply{}, nil
}
