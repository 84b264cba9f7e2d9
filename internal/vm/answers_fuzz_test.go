package vm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"testing"
	"unicode"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/wire"
)

// The calls whose answers have content.
var calls = []func(context.Context, wire.AgentService) (proto.Message, error){
	func(ctx context.Context, a wire.AgentService) (proto.Message, error) {
		return a.Stats(ctx, &wire.ProcessRef{})
	},
	func(ctx context.Context, a wire.AgentService) (proto.Message, error) {
		return a.Wait(ctx, &wire.ProcessRef{})
	},
	func(ctx context.Context, a wire.AgentService) (proto.Message, error) {
		return a.WaitOOM(ctx, &wire.OOMCount{})
	},
}

// answerWith makes one call to a guest that sends these bytes, and may then hang up, which can overtake them.
func answerWith(call uint8, sent []byte, hangUp bool) (proto.Message, error) {
	m := newMachine(Options{Node: settings.Default()})
	defer m.Close()
	host, guest := net.Pipe()
	m.control.replace(host)
	go func() {
		if _, err := guest.Read(make([]byte, 4096)); err == nil {
			_, _ = guest.Write(sent)
		}
		if hangUp {
			_ = guest.Close()
		}
	}()
	return calls[int(call)%len(calls)](context.Background(), m.Agent)
}

// firstAnswer frames a body as the answer to a connection's first call.
func firstAnswer(body []byte) []byte {
	return append(append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), 0, 0, 0, 1, 2, 0), body...)
}

func encoded(m proto.Message) []byte {
	body, _ := proto.Marshal(m)
	return body
}

// Whatever the guest answers, the call returns, and an error is a line of text that passes for none of containerd's.
func FuzzAnswers(f *testing.F) {
	log.L.Logger.SetOutput(io.Discard)
	for call, want := range []proto.Message{
		&wire.StatsResponse{Files: map[string]string{"cpu.stat": "usage_usec 1"}}, &wire.Exit{Status: 3, StdoutBytes: 9}, &wire.OOMCount{Kills: 1},
	} {
		sent := firstAnswer(encoded(&ttrpc.Response{Payload: encoded(want)}))
		if got, err := answerWith(uint8(call), sent, false); err != nil || !proto.Equal(got, want) {
			f.Errorf("got %v, %v, want %v", got, err, want)
		}
		f.Add(uint8(call), sent)
		f.Add(uint8(call), sent[:len(sent)-1])
		f.Add(uint8(call), firstAnswer(encoded(&ttrpc.Response{Status: status.New(codes.NotFound, "\x1b[2J\n: not found").Proto()})))
	}
	f.Fuzz(func(t *testing.T, call uint8, sent []byte) {
		_, err := answerWith(call, sent, true)
		if err == nil {
			return
		}
		acts := func(r rune) bool { return !unicode.IsGraphic(r) }
		if text := err.Error(); len(text) > 2<<10 || strings.ContainsFunc(text, acts) {
			t.Errorf("the error is %q", text)
		}
		if _, isStatus := status.FromError(err); isStatus || errdefs.IsNotFound(errgrpc.ToNative(errgrpc.ToGRPC(err))) || errors.Is(err, ttrpc.ErrClosed) {
			t.Errorf("the error %q passes for one of the host's", err)
		}
	})
}

// The shim is in no sandbox's cgroup, and two bytes of an answer can decode to an object.
func TestNoAnswerTakesMuchMemory(t *testing.T) {
	for size := 4 << 10; size <= 8<<20; size *= 2 {
		emptyDetails := bytes.Repeat([]byte{3<<3 | 2, 0}, size/2-8)
		sent := firstAnswer(append(binary.AppendUvarint([]byte{1<<3 | 2}, uint64(len(emptyDetails))), emptyDetails...))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := answerWith(0, sent, false)
		runtime.ReadMemStats(&after)
		if size > maxAnswer && size <= maxFrame && (err == nil || !strings.Contains(err.Error(), "too long to read")) {
			t.Errorf("an answer of %d KiB gave %v", len(sent)>>10, err)
		}
		if took := after.TotalAlloc - before.TotalAlloc; took > 8<<20 {
			t.Errorf("an answer of %d KiB took %d MiB", len(sent)>>10, took>>20)
		}
	}
}
