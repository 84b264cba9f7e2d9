package cgroup

import "testing"

func TestParsePath(t *testing.T) {
	for path, want := range map[string]string{
		"/default//a/":                    "/default/a",
		"a/b":                             "a/b",
		":docker:a":                       "/system.slice/docker-a.scope",
		"kubepods-burstable.slice:cri:id": "/kubepods.slice/kubepods-burstable.slice/cri-id.scope",
		"-.slice:p:a":                     "/p-a.scope",
		// Removing a group kills what is in it, so none of these may pass.
		"/": "", "": "", "/a/../..": "", "system.slice:docker:": "", "system:docker:a": "", "a--b.slice:p:n": "",
	} {
		if got, err := parsePath(path); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v", path, got, err)
		}
	}
}

func TestSharesToWeightKeepsTheEndsAndTheDefault(t *testing.T) {
	for shares, want := range map[uint64]uint64{2: 1, 1024: 100, 262144: 10000} {
		if got := sharesToWeight(shares); got != want {
			t.Errorf("%d shares: weight %d, want %d", shares, got, want)
		}
	}
}
