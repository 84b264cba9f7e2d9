//go:build e2e

// Package posix is go-fuse's filesystem suite as a program, which the end-to-end suite runs inside a container.
package posix

import (
	"flag"
	"maps"
	"os"
	"slices"
	"testing"

	"github.com/hanwen/go-fuse/v2/posixtest"
)

var dir = flag.String("dir", "", "a directory on the filesystem to test")

func TestPOSIX(t *testing.T) {
	if *dir == "" {
		t.Skip("this runs inside a container, under TestPOSIXSuite")
	}
	for _, name := range slices.Sorted(maps.Keys(posixtest.All)) {
		t.Run(name, func(t *testing.T) {
			scratch, err := os.MkdirTemp(*dir, name)
			if err != nil {
				t.Fatal(err)
			}
			posixtest.All[name](t, scratch)
			if err := os.RemoveAll(scratch); err != nil {
				t.Error(err)
			}
		})
	}
}
