package settings

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/suggest"
)

const annotationPrefix = "io.agentvm."

var errNotBuilt = errors.New("this release does not support it yet")

// annotations has a check for the value of each key. A key whose feature is not built fails the create, because
// whoever asks for a limit must not get a container without one.
var annotations = map[string]func(value string) error{
	"io.agentvm.rootfs":       checkRootfs,
	"io.agentvm.policy":       checkedByPolicy,
	"io.agentvm.allow":        checkedByPolicy,
	"io.agentvm.disk-size":    notBuilt,
	"io.agentvm.volumes":      notBuilt,
	"io.agentvm.template":     notBuilt,
	"io.agentvm.idle-suspend": notBuilt,
	"io.agentvm.max-lifetime": notBuilt,
}

// checkedByPolicy leaves the value to package policy.
func checkedByPolicy(string) error { return nil }

func notBuilt(string) error { return errNotBuilt }

func checkRootfs(value string) error {
	switch value {
	case "shared":
		return nil
	case "block":
		return errNotBuilt
	}
	return fmt.Errorf("it must be shared or block; the nearest is %q", suggest.Nearest(value, []string{"shared", "block"}))
}

// CheckAnnotations refuses an unknown io.agentvm.* key or a bad value. Other keys are not ours.
func CheckAnnotations(all map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(all)) {
		if !strings.HasPrefix(strings.ToLower(strings.TrimSpace(key)), annotationPrefix) {
			continue
		}
		check, ok := annotations[key]
		if !ok {
			return fmt.Errorf("unknown annotation %q; the nearest is %q", key, suggest.Nearest(key, slices.Collect(maps.Keys(annotations))))
		}
		if err := check(all[key]); err != nil {
			return fmt.Errorf("annotation %s=%q: %w", key, all[key], err)
		}
	}
	return nil
}
