//go:build e2e

package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/console"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

func numbers(count int) string {
	var text strings.Builder
	for i := 1; i <= count; i++ {
		fmt.Fprintln(&text, i)
	}
	return text.String()
}

// slowReader consumes output slowly, so that the process sees backpressure.
type slowReader struct{ got buffer }

func (s *slowReader) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * 700 * time.Nanosecond)
	return s.got.Write(p)
}

func TestStatusAndBothOutputsReachTheClient(t *testing.T) {
	likeRunc(t, func(r *rig) {
		// The streams must also open by path, and for a user who does not own the pipes at first.
		got := r.try(r.nerdctlRun("--network", "none", "--user", "1000", busybox, "sh", "-c", "echo out >/dev/stdout; echo err >&2; exit 3")...)
		r.equal("the outcome", got, outcome{"out\n", "err\n", 3})
	})
}

func TestLargeOutputArrivesWhole(t *testing.T) {
	count := scaled(1_000_000)
	want := numbers(count)
	likeRunc(t, func(r *rig) {
		c := r.start()
		command := []string{"seq", fmt.Sprint(count)}
		if r.runtime == runc {
			// It reports the exit at once, and ctr then drops what it has not read.
			command = []string{"sh", "-c", fmt.Sprint("seq ", count, "; sleep 1")}
		}
		for _, slow := range []bool{false, true} {
			for _, args := range [][]string{
				r.ctrRun(nil, command...),
				append([]string{"ctr", "task", "exec", "--exec-id", newID(), c.ID()}, command...),
			} {
				var reader slowReader
				cmd := r.command(args...)
				if cmd.Stdout = &reader.got; slow {
					cmd.Stdout = &reader
				}
				r.succeeded(args, r.finish(cmd))
				if got := reader.got.String(); got != want {
					r.Errorf("%s, slow reader %t: %d bytes, want %d", args, slow, len(got), len(want))
				}
			}
		}
	})
}

func TestOutputWaitsForAReaderThatStartsLate(t *testing.T) {
	r := onAgentvm(t)
	// This output fits in the buffers along the way, so the process exits before anything reads.
	const count = 25_000
	args := append([]string{"sh", "-c", fmt.Sprintf(`"$@" | (sleep %d; cat)`, factor), "sh"}, r.ctrRun(nil, "seq", fmt.Sprint(count))...)
	r.equal("the bytes", len(r.try(args...).stdout), len(numbers(count)))
}

func TestLongExitIsPublishedAfterTheLastByte(t *testing.T) {
	takesMinutes(t)
	r := onAgentvm(t)
	count := scaled(1_000_000)
	log := filepath.Join(r.TempDir(), "new/dir/log")
	r.wait(r.startWith(cio.LogFile(log), busybox, script(fmt.Sprint("seq ", count))))
	r.equal("the bytes of the container", len(read(log)), len(numbers(count)))

	// The child keeps the pipe open, so there is no EOF to wait for.
	p := r.start().add(cio.LogFile(log+"2"), false, "sh", "-c", fmt.Sprint("sleep 1000 & seq ", count))
	r.check(p.Start(r.ctx))
	r.wait(p)
	r.equal("the bytes of the exec", len(read(log+"2")), len(numbers(count)))
}

func TestLongKillDoesNotWaitForAClientThatHasStoppedReading(t *testing.T) {
	takesMinutes(t)
	likeRunc(t, func(r *rig) {
		reader, writer := io.Pipe()
		defer func() { _ = reader.Close() }()
		c := r.startWith(into(writer, io.Discard), busybox, oci.WithProcessArgs("yes"))
		_, err := reader.Read(make([]byte, 1))
		r.check(err)
		c.kill(syscall.SIGKILL)
		r.equal("the status", r.wait(c), 137)
	})
}

func TestStdinEndsWithTheClients(t *testing.T) {
	input := make([]byte, scaled(100<<20))
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)
	likeRunc(t, func(r *rig) {
		name := r.detach("--network", "none", busybox, "sleep", "100000")
		cmd := r.command("nerdctl", "exec", "-i", name, "sha256sum")
		cmd.Stdin = bytes.NewReader(input)
		r.equal("the hash", r.succeeded("sha256sum", r.finish(cmd)), fmt.Sprintf("%x  -", sha256.Sum256(input)))
		r.equal("cat without -i", r.try("nerdctl", "exec", name, "cat"), outcome{})

		cmd = r.command(r.nerdctlRun("-i", "--network", "none", busybox, "cat")...)
		cmd.Stdin = strings.NewReader("piped")
		r.equal("the container's input", r.succeeded("cat", r.finish(cmd)), "piped")
	})
}

func TestExecGetsTheSizeOfTheClientsTerminal(t *testing.T) {
	likeRunc(t, func(r *rig) {
		name := r.detach("--network", "none", busybox, "sleep", "100000")
		master, path, err := console.NewPty()
		r.check(err)
		defer func() { _ = master.Close() }()
		r.check(master.Resize(console.WinSize{Height: 40, Width: 120}))
		terminal, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
		r.check(err)
		defer func() { _ = terminal.Close() }()
		var screen buffer
		go func() { _, _ = io.Copy(&screen, master) }()

		cmd := r.command("nerdctl", "exec", "-it", name, "stty", "size")
		cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = terminal, terminal, terminal, &syscall.SysProcAttr{Setsid: true, Setctty: true}
		if err := cmd.Run(); err != nil {
			r.Fatalf("%v: %s", err, &screen)
		}
		r.within(5*time.Second, "stty prints 40 120", func() bool { return strings.Contains(screen.String(), "40 120") })
	})
}

func TestResizeBeforeAndAfterStart(t *testing.T) {
	const report = `trap 'stty size' WINCH; stty size; while :; do sleep 0.1; done`
	terminal := func(screen *buffer) cio.Creator {
		return cio.NewCreator(cio.WithStreams(nil, screen, nil), cio.WithTerminal)
	}
	shows := func(r *rig, screen *buffer, text string) {
		r.Helper()
		r.within(5*time.Second, "the terminal shows "+text, func() bool { return strings.Contains(screen.String(), text) })
	}
	likeRunc(t, func(r *rig) {
		var screen, execScreen buffer
		c := r.create(r.container(busybox, oci.WithTTY, script(report)), terminal(&screen))
		r.check(c.Resize(r.ctx, 120, 40))
		r.check(c.Start(r.ctx))
		shows(r, &screen, "40 120\r\n")
		r.check(c.Resize(r.ctx, 90, 30))
		shows(r, &screen, "30 90\r\n")

		if r.runtime == runc {
			return // It ignores the resize of an exec that has not started.
		}
		p := c.add(terminal(&execScreen), true, "sh", "-c", report)
		r.check(p.Resize(r.ctx, 100, 50))
		r.check(p.Start(r.ctx))
		shows(r, &execScreen, "50 100\r\n")
		r.check(p.Resize(r.ctx, 80, 20))
		shows(r, &execScreen, "20 80\r\n")
	})
}

func TestTerminalLastsExactlyAsLongAsItsProcess(t *testing.T) {
	likeRunc(t, func(r *rig) {
		var screen buffer
		p := r.start().add(cio.NewCreator(cio.WithStreams(nil, &screen, nil), cio.WithTerminal), true, "sh", "-c",
			`trap '' HUP; exec </dev/null >/dev/null 2>&1; sleep 0.3; echo again >/dev/tty; sleep 1000 </dev/tty & sleep 0.3`)
		r.check(p.Start(r.ctx))
		r.wait(p)
		var ended atomic.Bool
		go func() { p.IO().Wait(); ended.Store(true) }()
		r.within(5*time.Second, "the output ends, although a child has the terminal", ended.Load)
		r.equal("the screen", screen.String(), "again\r\n")
	})
}

func TestLogsKeepTheStreamsApart(t *testing.T) {
	likeRunc(t, func(r *rig) {
		name := r.detach("--network", "none", busybox, "sh", "-c", "echo out; echo err >&2")
		r.equal("the status", r.must("nerdctl", "wait", name), "0")
		r.within(5*time.Second, "the logger exits", func() bool { return findProcess("_NERDCTL_INTERNAL_LOGGING") == 0 })
		r.equal("the logs", r.try("nerdctl", "logs", name), outcome{"out\n", "err\n", 0})
	})
}

func TestLoggingPrograms(t *testing.T) {
	r := onAgentvm(t)
	dir := r.TempDir()
	logger := r.write(dir+"/logger", `#!/bin/sh
echo "$CONTAINER_NAMESPACE $CONTAINER_ID" >"$2.who"
[ "$1" = silent ] || printf x >&5
exec 5>&-
/bin/cat <&3 >"$2.out" &
/bin/cat <&4 >"$2.err"
wait
`)
	uri := func(scheme, mode string) cio.Creator {
		return cio.LogURI(&url.URL{Scheme: scheme, Path: logger, RawQuery: url.Values{mode: {dir + "/" + scheme}}.Encode()})
	}
	for scheme, mode := range map[string]string{"binary": "silent", "binary-v2": "ready"} {
		c := r.startWith(uri(scheme, mode), busybox, script("echo out; echo err >&2"))
		r.wait(c)
		_, err := c.Delete(r.ctx)
		r.check(err)
		base := dir + "/" + scheme
		r.equal(scheme, read(base+".who")+read(base+".out")+read(base+".err"), "default "+c.ID()+"\nout\nerr\n")
	}
	for message, stdio := range map[string]cio.Creator{"did not say that it was ready": uri("binary-v2", "silent"), `unknown stdio scheme "ftp"`: uri("ftp", "x")} {
		_, err := r.container(busybox).NewTask(r.ctx, stdio)
		r.contains("the error", fmt.Sprint(err), message)
	}
}

func TestExecsLeaveNoDescriptors(t *testing.T) { repeatExecs(t, 40) }

func TestLongThousandsOfExecsLeaveNoDescriptors(t *testing.T) {
	takesMinutes(t)
	repeatExecs(t, 2000)
}

func repeatExecs(t *testing.T, count int) {
	r := onAgentvm(t)
	c := r.start()
	shim := r.sandbox(c.ID()).ShimPID
	// The container cannot see the agent, but the guest kernel's count includes the agent's open files.
	inGuest := func() int { return r.number(c.sh("cut -f1 /proc/sys/fs/file-nr")) }
	guestBefore, shimBefore := inGuest(), countEntries(proc(shim, "fd"))
	for i := range max(scaled(count), 10) {
		r.equal("the output", c.try("echo", fmt.Sprint(i)).stdout, fmt.Sprintln(i))
	}
	r.within(5*time.Second, "the shim's descriptors are closed", func() bool { return countEntries(proc(shim, "fd")) <= shimBefore })
	// The kernel's count is approximate, by up to 32 for each CPU. Each exec uses six.
	r.within(5*time.Second, "the guest's descriptors are closed", func() bool { return inGuest() <= guestBefore+32 })
}
