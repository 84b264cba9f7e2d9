package agentvm

import (
	"context"
	"errors"
	"io"
	"os"
	"testing"
	"testing/synctest"

	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestASourceStaysWhatItWas(t *testing.T) {
	dir := t.TempDir()
	fixtures.Write(t, dir+"/cache/file", []byte("mounted"))
	fixtures.Write(t, dir+"/other/file", []byte("private"))
	mounts := []Mount{{Source: dir + "/cache", Target: "/cache"}}
	parent, err := openSources(mounts)
	fixtures.Must(t, errors.Join(err, os.Rename(dir+"/cache", dir+"/moved"), os.Symlink("other", dir+"/cache")))
	fork, err := parent.clone()
	fixtures.Must(t, err)
	defer fork.close()
	parent.close()
	fixtures.Equal(t, "the fork's file", string(fixtures.Read(t, fork.mounts(mounts)[0].Source+"/file")), "mounted")
	if _, err := parent.clone(); err == nil {
		t.Error("closed sources were cloned")
	}
}

func TestOnlyANilAllowLeavesThePolicyWhole(t *testing.T) {
	for narrows, allow := range map[bool][]string{false: nil, true: {}} {
		config, err := Config{Image: "app", Allow: allow}.checked()
		fixtures.Must(t, err)
		choice, err := policy.Choose(config.annotations(), "")
		fixtures.Must(t, err)
		fixtures.Equal(t, "whether the policy is narrowed", choice.Allow != nil, narrows)
	}
}

func TestCancellingEndsABlockedRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocked, w := io.Pipe()
		defer w.Close() //nolint:errcheck // It never fails.
		ctx, cancel := context.WithCancelCause(t.Context())
		go func() {
			synctest.Wait()
			cancel(ErrClosed)
		}()
		if _, err := io.ReadAll(&cancellableReader{ctx: ctx, from: blocked}); !errors.Is(err, ErrClosed) {
			t.Errorf("the error is %v", err)
		}
	})
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestNoReadStartsAfterTheCommandHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		input, err := os.Create(t.TempDir() + "/input")
		fixtures.Must(t, err)
		s, dead, reads := &streams{input: input}, make(chan struct{}), 0
		defer s.wait()
		s.copyInput(t.Context(), readerFunc(func([]byte) (int, error) {
			reads++
			if reads > 1 {
				return 0, io.EOF
			}
			close(dead)
			return 1, nil
		}), dead)
		synctest.Wait()
		fixtures.Equal(t, "the number of reads", reads, 1)
	})
}

func TestACallerMayHaveItsOwnAgentProto(t *testing.T) {
	if _, err := protoregistry.GlobalFiles.FindFileByPath("agent.proto"); err == nil {
		t.Error("the path agent.proto is taken")
	}
}
