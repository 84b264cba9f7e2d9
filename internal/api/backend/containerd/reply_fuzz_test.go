package containerd

import (
	"bytes"
	"encoding/json"
	"path"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/toolbox"
)

// Whatever the toolbox sends, a result stays within the limits, names only files below DataDir, and is safe to show to a client.
func FuzzReply(f *testing.F) {
	const limit = 20
	for _, reply := range []toolbox.Reply{
		{Outcome: toolbox.Completed, Stdout: []byte("more than twenty bytes of é"), Value: "1", Images: [][]byte{[]byte("\x89PNG\r\n\x1a\n")}},
		{Outcome: toolbox.Failed, Exception: &toolbox.Exception{Name: "E", Traceback: []string{"the first line", "the second line"}}},
		{Outcome: toolbox.Completed, Files: []toolbox.File{{Path: []byte("a/../b"), Modified: time.Unix(1, 0)}, {Path: []byte("../c")}}},
		{Outcome: toolbox.Killed, ExitCode: 137},
		{Failure: &toolbox.Failure{Kind: toolbox.Invalid, Message: "\x1b[2J"}},
	} {
		content, _ := json.Marshal(reply)
		f.Add([]byte("D\x00\x00\x00\x02hiE\x00\x00\x00\x00"), content)
	}
	f.Add([]byte("M\xff\xff\xff\xff"), []byte{})
	f.Fuzz(func(t *testing.T, frames, message []byte) {
		sent := bytes.NewBuffer(bytes.Clone(frames))
		_ = toolbox.WriteFrame(sent, toolbox.Message, message)
		size, streamed := sent.Len(), 0
		reply, err := readReply(sent, 1<<20, func(c backend.Chunk) error { streamed += len(c.Data); return nil })
		if streamed > size || err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
			t.Errorf("%d bytes were streamed, and the error is %q", streamed, err)
		}
		if err != nil {
			return
		}
		files, _ := filesOf(reply, backend.MaxFiles)
		for _, file := range files {
			if byID, _ := backend.FilePath(file.ID); byID != file.Path || path.Clean(byID) != byID || !strings.HasPrefix(byID, backend.DataDir+"/") || file.Size < 0 {
				t.Errorf("it lists %+v", file)
			}
		}
		if r, err := codeResult(reply, limit); err == nil {
			texts := []string{r.Stdout, r.Stderr, r.Value}
			if r.Error != nil {
				texts = append(texts, r.Error.Value, strings.Join(r.Error.Traceback, ""))
			}
			for _, text := range texts {
				if len(text) > limit || !utf8.ValidString(text) {
					t.Errorf("a result has the text %q", text)
				}
			}
		}
		var s service
		s.MaxOutput = limit
		if r, err := s.commandResult("id", reply, nil); err == nil && (max(len(r.Stdout), len(r.Stderr)) > limit || r.ExitCode>>8 != 0) {
			t.Errorf("a command's result is %+v", r)
		}
	})
}
