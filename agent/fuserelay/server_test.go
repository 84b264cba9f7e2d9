package fuserelay

import (
	"bytes"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/wire/fuselink"
)

// packets records each write to a stream.
type packets struct {
	io.Reader
	written chan []byte
}

func (p packets) Write(data []byte) (int, error) {
	p.written <- slices.Clone(data)
	return len(data), nil
}

func (p packets) are(t *testing.T, when string, want ...[]byte) {
	t.Helper()
	synctest.Wait()
	var got [][]byte
	for len(p.written) > 0 {
		got = append(got, <-p.written)
	}
	if !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("%s: got the packets %.60x, want %.60x", when, got, want)
	}
}

func TestForgetTravelsWithTheNextRequestOrSoonAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sent := packets{written: make(chan []byte, 10)}
		s := newServer(sent, nil)
		forget := fuselink.NewRequest(fuselink.Forget, 0, file, fuselink.AppendNumbers(nil, 1))
		small := fuselink.NewRequest(fuselink.Unlink, 1, dir, []byte("other\x00"))
		large := fuselink.NewRequest(fuselink.Write, 2, other, make([]byte, maxDelayed))

		s.delay(forget)
		sent.are(t, "at first")
		s.send(small)
		sent.are(t, "with a small request", slices.Concat(forget, small))
		s.delay(forget)
		s.send(large)
		sent.are(t, "with a large request", forget, large)
		for range 2 {
			s.delay(forget)
			time.Sleep(forgetDelay)
			sent.are(t, "with no request", forget)
		}
		count := maxDelayed/len(forget) + 1
		for range count {
			s.delay(forget)
		}
		sent.are(t, "when many wait", bytes.Repeat(forget, count))
		time.Sleep(forgetDelay)
		sent.are(t, "afterwards")
	})
}
