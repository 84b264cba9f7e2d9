package vm

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/containerd/log"
	"google.golang.org/protobuf/proto"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/vm/bootcache"
	"github.com/agentvm/agentvm/internal/wire"
)

// Compiled seccomp filters are kept in the boot cache entry, whose key covers the crun that made them.
const (
	filterVersion = 1
	filterPrefix  = "seccomp-"
	maxFilters    = 32
)

func filterPath(t bootcache.Template, profile []byte) string {
	return filepath.Join(t.Dir, fmt.Sprintf("%s%d-%x", filterPrefix, filterVersion, sha256.Sum256(profile)))
}

// loadFilter returns nil unless the profile has been compiled, and its file is whole.
func loadFilter(t bootcache.Template, profile []byte) *wire.Filter {
	if profile == nil {
		return nil
	}
	content, _ := os.ReadFile(filterPath(t, profile))
	if len(content) < sha256.Size {
		return nil
	}
	var filter wire.Filter
	if body := content[sha256.Size:]; sha256.Sum256(body) != [sha256.Size]byte(content) || proto.Unmarshal(body, &filter) != nil {
		return nil
	}
	return &filter
}

// keepFilter writes a checksum and then the filter, unless that is empty.
func keepFilter(t bootcache.Template, profile []byte, filter *wire.Filter) error {
	body, err := proto.Marshal(filter)
	if len(body) == 0 {
		return err
	}
	sum := sha256.Sum256(body)
	return atomicfile.Write(filterPath(t, profile), bytes.NewReader(append(sum[:], body...)), 0o600)
}

// compileFilter may be called only on a VM that has just been restored from t. Such a VM has no share, disk or network yet, so
// it is as trustworthy as the cache. After a failure the container's own create compiles, or says what is wrong.
func (m *Machine) compileFilter(ctx context.Context, t bootcache.Template) {
	if kept, _ := fs.Glob(os.DirFS(t.Dir), filterPrefix+"*"); len(kept) >= maxFilters {
		return
	}
	filter, err := m.Agent.Compile(ctx, &wire.Profile{Json: m.options.Seccomp})
	if err == nil {
		err = keepFilter(t, m.options.Seccomp, filter)
	}
	if err != nil {
		log.G(ctx).WithError(err).Warn("the container's seccomp filter is not kept, so the next will compile it again")
	}
}
