package image

import (
	"testing"

	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredRecord(t *testing.T) {
	const key = "0123456789abcdef0123456789abcdef"
	from := origin{Path: "/snapshots/1/fs", Stamp: "a stamp"}
	fixtures.Keep(t, "image", func(t *testing.T, dir string) {
		fixtures.Must(t, Cache{Dir: dir}.saveRecord(key, Root{image: []layer{{origin: from}}}, "sha256:1234"))
	}, func(t *testing.T, dir string) {
		r, err := Cache{Dir: dir}.record(key)
		fixtures.Must(t, err)
		fixtures.Equal(t, "the record", r, record{Version: r.Version, Digest: "sha256:1234", Layers: []origin{from}})
	})
}
