package ocispec

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/rootfs/share"
)

func TestEachShareKnowsWhatCoversIt(t *testing.T) {
	dir := t.TempDir()
	setup := exec.Command("sh", "-ec", `mkdir -p root/etc root/empty w/sub w/real other; echo x >root/etc/hosts; echo x >w/.env; echo x >w/real/key
		ln -s /w root/work; ln -s real w/via; ln -s via/key w/link`)
	if setup.Dir = dir; setup.Run() != nil {
		t.Fatal("the files could not be made")
	}
	kinds := map[share.CoverKind]string{share.Linked: "~", share.Harmless: "?"}
	// A mount is SOURCE:DESTINATION. Each share's covers follow the root's, with ? for harmless and ~ for linked.
	for mounts, want := range map[string]string{
		"w:/w /dev/null:/w/.env":                     "w? w/.env? | .env",
		"/dev/null:/etc/hosts tmpfs:/empty":          "etc/hosts empty?",
		"w:/work tmpfs:/w/missing/dir":               "w? w/missing/dir? | missing/dir",
		"w:/w other:/w/sub tmpfs:/w/sub/x":           "w? w/sub? w/sub/x? | sub | x",
		"w:/w w/sub:/w/sub /dev/null:/w/sub/.env":    "w? w/sub? w/sub/.env? | sub? sub/.env | .env",
		"w:/w/a other:/w":                            "w/a? w? | . | ",
		"w:/w /dev/null:/w/link":                     "w? w/real/key? | real/key link~ via/key~",
		"w:/w volume:/w/cache":                       "w? w/cache? | cache",
		"w:/w masked:/w/.env masked:/w/nothing":      "w? w/.env? | .env",
		"w:/w tmpcopyup:/w/real /dev/null:/w/./.env": "w? w/real? w/.env? | real? .env",
	} {
		spec := &specs.Spec{Root: &specs.Root{Path: dir + "/root"}}
		translation := &Translation{Guest: &specs.Spec{Linux: &specs.Linux{}}}
		var volumes []settings.VolumeMount
		for mount := range strings.FieldsSeq(mounts) {
			switch source, destination, _ := strings.Cut(mount, ":"); source {
			case "volume":
				volumes = append(volumes, settings.VolumeMount{Path: destination})
			case "masked":
				translation.Guest.Linux.MaskedPaths = append(translation.Guest.Linux.MaskedPaths, destination)
			case "tmpfs", "tmpcopyup":
				spec.Mounts = append(spec.Mounts, specs.Mount{Type: "tmpfs", Destination: destination, Options: []string{source}})
			default:
				spec.Mounts = append(spec.Mounts, specs.Mount{Type: "bind", Source: source, Destination: destination})
			}
		}
		if err := translation.addMounts(dir, spec); err != nil {
			t.Fatal(err)
		}
		translation.FindCovers(volumes)
		var got []string
		for _, s := range translation.Shares {
			var covers []string
			for _, c := range s.Covers {
				covers = append(covers, fmt.Sprint(c.Path, kinds[c.Kind]))
			}
			got = append(got, strings.Join(covers, " "))
		}
		if got := strings.Join(got, " | "); got != want {
			t.Errorf("%s: got %q, want %q", mounts, got, want)
		}
	}
}
