package agent

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/agentvm/agentvm/internal/wire"
)

// filterCache is where crun looks for a filter before it compiles one.
const filterCache = stateDir + "/.cache/seccomp"

// Compile compiles a seccomp profile by creating a container with it, because crun offers no other way.
func (s *service) Compile(ctx context.Context, profile *wire.Profile) (*wire.Filter, error) {
	if err := s.withRehearsal(ctx, string(profile.GetJson()), func(string) error { return nil }); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(filterCache)
	if len(entries) != 1 {
		return nil, errors.Join(errors.New("crun has not cached one filter"), err)
	}
	program, err := os.ReadFile(filepath.Join(filterCache, entries[0].Name()))
	return &wire.Filter{Name: entries[0].Name(), Program: program}, err
}

func cacheFilter(f *wire.Filter) error {
	if f == nil {
		return nil
	}
	if err := os.MkdirAll(filterCache, 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(filterCache, filepath.Base(f.GetName())), f.GetProgram(), 0o600)
}
