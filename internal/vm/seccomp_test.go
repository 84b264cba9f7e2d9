package vm

import (
	"os"
	"testing"

	"github.com/agentvm/agentvm/internal/vm/bootcache"
	"github.com/agentvm/agentvm/internal/wire"
	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredFilter(t *testing.T) {
	profile := []byte(`{"defaultAction":"SCMP_ACT_ALLOW"}`)
	fixtures.Keep(t, "seccomp-filter", func(t *testing.T, dir string) {
		fixtures.Must(t, keepFilter(bootcache.Template{Dir: dir}, profile, &wire.Filter{Name: "name", Program: []byte("program")}))
	}, func(t *testing.T, dir string) {
		kept := bootcache.Template{Dir: dir}
		filter := loadFilter(kept, profile)
		fixtures.Equal(t, "the filter", filter.GetName()+" "+string(filter.GetProgram()), "name program")
		fixtures.Equal(t, "whether another profile has one", loadFilter(kept, []byte("{}")) != nil, false)

		content, err := os.ReadFile(filterPath(kept, profile))
		fixtures.Must(t, err)
		content[len(content)-1]++
		fixtures.Must(t, os.WriteFile(filterPath(kept, profile), content, 0o600))
		fixtures.Equal(t, "whether a damaged one is used", loadFilter(kept, profile) != nil, false)
	})
}
