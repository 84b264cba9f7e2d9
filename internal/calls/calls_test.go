package calls

import (
	"bytes"
	"encoding/json"
	"io"
	"testing"
)

// The shim reads these lines from a gateway, which a guest may have taken over. Each gets at most one answer.
func FuzzServe(f *testing.F) {
	serve := func(lines []byte) []byte {
		var answers bytes.Buffer
		handlers := Handlers{}
		Method[[]string, int]("Count").Handle(handlers, func(words []string) (int, error) { return len(words), nil })
		NewPeer(struct {
			io.ReadCloser
			io.Writer
		}{io.NopCloser(bytes.NewReader(lines)), &answers}).Serve(handlers)
		return answers.Bytes()
	}
	const call = `{"ID":1,"Method":"Count","Body":["a"]}` + "\n"
	if got := string(serve([]byte(call))); got != `{"ID":1,"Body":1}`+"\n" {
		f.Errorf("the answer is %q", got)
	}
	for _, seed := range []string{call + call, `{"ID":7,"Error":"x"}` + "\n" + call, `{"Method":"\n"}`, `{"Method":"Count","Body":{}}`, "[\n" + call} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, lines []byte) {
		left := bytes.Count(lines, []byte("\n")) + 1
		for line := range bytes.Lines(serve(lines)) {
			var m message
			if left--; left < 0 || json.Unmarshal(line, &m) != nil || m.Method != "" {
				t.Errorf("%q was answered by %q", lines, line)
			}
		}
	})
}
