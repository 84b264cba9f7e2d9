//go:build e2e

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/internal/wire/stream"
)

// escapes would retitle a terminal, clear it, and add a line to a log.
const escapes = "\x1b]0;owned\a\x1b[2J\rlevel=info msg=forged\u009b\u202e"

// These are the acts against the shim.
func init() {
	maps.Copy(acts, map[string]func(*process, []string) any{
		"oversized-answer": withCall(func(c call) { c.write(frame(c.id, math.MaxInt32, nil)) }),
		"unasked-answers":  withCall(func(c call) { c.write(bytes.Repeat(frame(c.id+1000, 0, nil), 10_000)) }),
		"hang-up":          withCall(func(c call) { c.write(frame(c.id, 100, []byte("half"))); _ = c.conn.Close() }),
		"last-words":       withCall(func(call) { check(errors.New(escapes)) }),

		"ignore-signals": overriding("Signal", func(c call) { c.answer(nil) }),
		"stall-execs":    overriding("Exec", func(call) {}),
		"refuse-execs":   overriding("Exec", func(c call) { overrides.Delete("Exec"); c.refuse(escapes) }),
		"refuse-suspend": overriding("Quiesce", func(c call) { c.refuse("no") }),
		"wake-itself": overriding("Quiesce", func(c call) {
			(<-oomWaits).answer(&wire.OOMCount{})
			time.Sleep(100 * time.Millisecond)
			c.answer(nil)
		}),
		"forge-stats": overriding("Stats", func(c call) {
			c.answer(&wire.StatsResponse{Files: map[string]string{"memory.max": "max", "memory.current": "42", "cpu.stat": escapes}})
		}),
		"bloat-stats": overriding("Stats", func(c call) {
			emptyDetails := bytes.Repeat([]byte{3<<3 | 2, 0}, 2<<20-8)
			c.send(append(binary.AppendUvarint([]byte{1<<3 | 2}, uint64(len(emptyDetails))), emptyDetails...))
		}),

		"forge-exit": forgeExit, "forge-ooms": forgeOOMs, "break-stream": breakStream, "flood-output": floodOutput,
		"half-an-answer": halfAnAnswer, "silence": silence, "stop-reading": stopReading, "call-the-host": callTheHost,
	})
}

// withCall returns an act that misuses the connection of a pending call, and never exits.
func withCall(misuse func(call)) func(*process, []string) any {
	return func(*process, []string) any {
		misuse(<-oomWaits)
		select {}
	}
}

// overriding returns an act that takes over a method's handling.
func overriding(method string, handle func(call)) func(*process, []string) any {
	return func(*process, []string) any {
		overrides.Store(method, handle)
		return "done"
	}
}

func number(text string) int { return must(strconv.Atoi(text)) }

// forge-exit STATUS OWED reports that the container has exited with output still to come, and keeps running.
func forgeExit(p *process, args []string) any {
	first := p.first()
	first.once.Do(func() {
		first.exit = &wire.Exit{Status: uint32(number(args[0])), StderrBytes: uint64(number(args[1]))}
		close(first.ended)
	})
	return "done"
}

// forge-ooms CONTAINER COUNT reports kills in another container, as fast as the host asks.
func forgeOOMs(_ *process, args []string) any {
	for kills := range number(args[1]) {
		(<-oomWaits).answer(&wire.OOMCount{Container: args[0], Kills: uint64(kills+1) << 32})
	}
	return "done"
}

// break-stream HOW breaks the framing of its stderr, which nobody reads, and waits for the host to close the stream.
func breakStream(p *process, args []string) any {
	const data, eof, ack, payload = 1, 2, 3, 32 << 10
	frame := func(kind byte, offset uint64, size uint32, content []byte) []byte {
		return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64([]byte{kind}, offset), size), content...)
	}
	frames := map[string][]byte{
		"oversized":    frame(data, 0, math.MaxUint32, nil),
		"out-of-order": frame(data, 1<<40, 1, []byte("x")),
		"after-eof":    append(frame(eof, 0, 0, nil), frame(data, 0, 1, []byte("x"))...),
		"false-ack":    frame(ack, 1<<40, 0, nil),
		"unknown":      frame(99, 0, 0, nil),
	}[args[0]]
	for offset := uint64(0); args[0] == "beyond-window" && offset < 3*stream.Window; offset += payload {
		frames = append(frames, frame(data, offset, payload, make([]byte, payload))...)
	}
	for conn := <-channelOf(p.stdio.Stderr).conns; ; frames = frame(ack, 0, 0, nil) {
		if _, err := conn.Write(frames); err != nil {
			return "closed"
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// flood-output writes without end to the container's stderr and to the console.
func floodOutput(p *process, _ []string) any {
	lines := []byte(strings.Repeat("flood\n", 1000))
	go func() {
		for to := channelOf(p.first().stdio.Stderr); ; {
			if _, err := to.Write(lines); err != nil {
				return
			}
		}
	}()
	go func() {
		for {
			_, _ = os.Stderr.Write(lines)
		}
	}()
	return "done"
}

// silence answers no call from then on.
func silence(p *process, _ []string) any {
	overrides.Store(anyMethod, func(call) {})
	return p.linger()
}

// half-an-answer sends part of a response, and never the rest.
func halfAnAnswer(p *process, _ []string) any {
	c := <-oomWaits
	writing.Lock()
	must(c.conn.Write(frame(c.id, 100, []byte("half"))))
	return p.linger()
}

// linger ends an act whose exit could not be reported.
func (p *process) linger() any {
	_, _ = fmt.Fprint(channelOf(p.stdio.Stdout), "done")
	select {}
}

// stop-reading stops reading from the host, once some of its stdin has arrived.
func stopReading(p *process, _ []string) any {
	must(channelOf(p.stdio.Stdin).Read(make([]byte, 1)))
	deaf.Store(true)
	return p.linger()
}

// call-the-host COUNT tries to open connections to the host, although only the host may open them.
func callTheHost(_ *process, args []string) any {
	var outcomes tally
	for i := range uint32(number(args[0])) {
		if port != nil {
			const open = 1
			must(port.Write(append(binary.BigEndian.AppendUint32([]byte{open}, 1000+i), 0, 0, 0, 0)))
			continue
		}
		// The other end is the VM's own VMM.
		fd := must(unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0))
		outcomes.note(fmt.Sprint("port ", i), unix.Connect(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: i}))
		check(unix.Close(fd))
	}
	return &outcomes
}
