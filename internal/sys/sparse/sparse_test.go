package sparse

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"testing"
)

func newFile(t *testing.T) *os.File {
	f, err := os.CreateTemp(t.TempDir(), "")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = f.Close() })
	return f
}

// patchwork has data, written zeros and holes, of all sizes and at any offset.
func patchwork(t *testing.T, seed uint64) (f *os.File, content []byte, data int64) {
	random := rand.New(rand.NewPCG(seed, 0))
	f, content = newFile(t), make([]byte, 8<<20+random.IntN(5000))
	_ = f.Truncate(int64(len(content)))
	for range 12 {
		part := content[random.IntN(len(content)-1<<20):]
		offset := int64(len(content) - len(part))
		if random.IntN(2) == 0 {
			part = part[:random.IntN(1<<20)]
			clear(part)
		} else {
			part = part[:copy(part, bytes.Repeat([]byte{7}, 1+random.IntN(chunkSize)))]
			data += 3 * chunkSize
		}
		if _, err := f.WriteAt(part, offset); err != nil {
			t.Fatal(err)
		}
	}
	return f, content, data
}

func TestEveryWayKeepsTheContentAndOnlyTheData(t *testing.T) {
	for seed := range uint64(10) {
		from, content, data := patchwork(t, seed)
		copied, unpacked := newFile(t), newFile(t)
		var packed bytes.Buffer
		err := errors.Join(Pack(&packed, from), Dig(from), Copy(copied, from))
		packed.WriteString("next")
		if err := errors.Join(err, Unpack(unpacked, &packed)); err != nil || packed.String() != "next" {
			t.Fatalf("seed %d: %v, with %d bytes left", seed, err, packed.Len())
		}
		for what, f := range map[string]*os.File{"dug": from, "copied": copied, "unpacked": unpacked} {
			if got, _ := os.ReadFile(f.Name()); !bytes.Equal(got, content) || Used(f.Name()) > data+chunkSize {
				t.Errorf("seed %d: the %s file differs, or takes %d bytes for %d", seed, what, Used(f.Name()), data)
			}
		}
	}
}

func TestDamageIsFound(t *testing.T) {
	from, _, _ := patchwork(t, 1)
	var packed bytes.Buffer
	if err := Pack(&packed, from); err != nil {
		t.Fatal(err)
	}
	for _, at := range []int{0, 7, 8, 11, 12, 16, packed.Len() / 2, packed.Len() - 9, packed.Len() - 1} {
		flipped := bytes.Clone(packed.Bytes())
		flipped[at] ^= 1
		for _, damaged := range [][]byte{flipped, packed.Bytes()[:at]} {
			if err := Unpack(newFile(t), bytes.NewReader(damaged)); err != ErrDamaged {
				t.Errorf("damage at %d gives %v", at, err)
			}
		}
	}
}
