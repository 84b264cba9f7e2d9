package toolbox

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// A background command has a supervisor process, which answers on a socket, and a result file. The file is empty until the
// supervisor writes the final Reply to it and exits.
const (
	maxRunning  = 64
	maxFinished = 128
)

func (c *call) commandsDir() string { return filepath.Join(c.StateDir, "commands") }

func (c *call) resultFile() string { return filepath.Join(c.commandsDir(), c.ID) }

func (c *call) start() (reply Reply, err error) {
	if err := c.makeRoom(); err != nil {
		return reply, err
	}
	request, input := c.Request, &bytes.Buffer{}
	request.Op = opSupervise
	if err := WriteMessage(input, request); err != nil {
		return reply, err
	}
	cmd := detached(Serve)
	cmd.Stdin = input
	answer, err := cmd.StdoutPipe()
	if err != nil {
		return reply, err
	}
	if err := cmd.Start(); err != nil {
		return reply, err
	}
	return reply, readMessage(answer, &reply)
}

// makeRoom enforces maxRunning, and deletes the oldest results beyond maxFinished.
func (c *call) makeRoom() error {
	if err := os.MkdirAll(c.commandsDir(), 0o755); err != nil {
		return err
	}
	entries, err := os.ReadDir(c.commandsDir())
	if err != nil {
		return err
	}
	var finished []fs.FileInfo
	var running int
	for _, entry := range entries {
		if conn, err := net.Dial("unix", c.socket(entry.Name())); err == nil {
			running++
			_ = conn.Close()
		} else if info, err := entry.Info(); err == nil {
			finished = append(finished, info)
		}
	}
	if running >= maxRunning {
		return fail(Quota, "the sandbox has %d commands in the background", running)
	}
	slices.SortFunc(finished, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range finished[:max(0, len(finished)-maxFinished)] {
		_ = os.Remove(filepath.Join(c.commandsDir(), info.Name())) // Another request may have removed it.
	}
	return nil
}

// supervise starts a background command, and answers for it until all its processes have exited.
func (c *call) supervise() (Reply, error) {
	listener, err := net.Listen("unix", c.socket(c.ID))
	if err != nil {
		return Reply{}, err
	}
	if err := os.WriteFile(c.resultFile(), nil, 0o644); err != nil {
		return Reply{}, err
	}
	j, err := c.startJob(nil)
	if err != nil {
		return Reply{}, errors.Join(err, os.Remove(c.resultFile()), listener.Close())
	}
	c.afterReply = func() error {
		go func() {
			<-j.gone
			// If the disk is full, the result is still served from memory.
			if result, err := json.Marshal(j.state()); err == nil && os.WriteFile(c.resultFile(), result, 0o644) == nil {
				c.syncDisk()
				_ = listener.Close()
			}
		}()
		var answers sync.WaitGroup
		defer answers.Wait()
		for {
			switch conn, err := listener.Accept(); {
			case err == nil:
				answers.Go(func() { j.answer(conn) })
			case errors.Is(err, net.ErrClosed):
				return nil
			default:
				time.Sleep(100 * time.Millisecond) // The sandbox is short of descriptors or memory, which may pass.
			}
		}
	}
	return Reply{Outcome: Running}, nil
}

func (j *job) answer(conn net.Conn) {
	defer conn.Close() //nolint:errcheck // Nothing is buffered.
	var op Op
	if readMessage(conn, &op) != nil {
		return
	}
	if op == OpKill {
		j.kill(Killed)
	}
	_ = WriteMessage(conn, j.state()) // The client may have gone.
}

// askSupervisor fetches or kills a background command.
func (c *call) askSupervisor() (reply Reply, err error) {
	if conn, err := net.Dial("unix", c.socket(c.ID)); err == nil {
		defer conn.Close() //nolint:errcheck // Nothing is buffered.
		if WriteMessage(conn, c.Op) == nil && readMessage(conn, &reply) == nil {
			return reply, nil
		}
	}
	result, err := os.ReadFile(c.resultFile())
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return reply, fail(NotFound, "command %s", c.ID)
	case err != nil:
		return reply, err
	case len(result) == 0:
		return Reply{
			Outcome: Killed, ExitCode: 128 + int(syscall.SIGKILL), Truncated: true,
			Stderr: fmt.Appendln(nil, "agentvm: the sandbox was restarted, or something in it killed the command's supervisor, which had its output"),
		}, nil
	}
	return reply, json.Unmarshal(result, &reply)
}
