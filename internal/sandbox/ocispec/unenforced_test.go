package ocispec

import (
	"strings"
	"testing"

	"github.com/containerd/log"
	"github.com/opencontainers/runtime-spec/specs-go"
)

func TestMountPropagation(t *testing.T) {
	var logged strings.Builder
	defer log.L.Logger.SetOutput(log.L.Logger.Out)
	log.L.Logger.SetOutput(&logged)
	for _, c := range []struct{ kind, options, inGuest, refusal, warning string }{
		{kind: "bind", options: "rbind,shared", refusal: "/data cannot have shared propagation"},
		{kind: "none", options: "rbind,rprivate,rshared,ro", refusal: "/data cannot have rshared propagation"},
		{kind: "bind", options: "rbind,slave", inGuest: "rbind", warning: "/data in the container id has slave propagation"},
		{kind: "bind", options: "rbind,rslave,ro", inGuest: "rbind,ro", warning: "/data in the container id has rslave propagation"},
		{kind: "bind", options: "rbind,rshared,rprivate", inGuest: "rbind,rprivate"},
		{kind: "bind", options: "rbind", inGuest: "rbind"},
		{kind: "tmpfs", options: "rshared", inGuest: "rshared"}, // The guest's kernel can apply it.
	} {
		t.Run(c.kind+","+c.options, func(t *testing.T) {
			logged.Reset()
			spec := baseSpec()
			spec.Mounts = []specs.Mount{{Destination: "/data", Type: c.kind, Source: ".", Options: strings.Split(c.options, ",")}}
			got, err := Translate("id", t.TempDir(), spec, nil)
			if (err != nil) != (c.refusal != "") || err != nil && !strings.Contains(err.Error(), c.refusal) {
				t.Fatalf("got %v, want %q", err, c.refusal)
			}
			if text := logged.String(); (text != "") != (c.warning != "") || !strings.Contains(text, c.warning) {
				t.Errorf("the log has %q, want %q", text, c.warning)
			}
			if err == nil && strings.Join(got.Guest.Mounts[0].Options, ",") != c.inGuest {
				t.Errorf("the guest gets the options %v, want %s", got.Guest.Mounts[0].Options, c.inGuest)
			}
		})
	}
}
