package machine

import (
	"context"
	"errors"
	"testing"

	"github.com/agentvm/agentvm/internal/vmm"
)

// failingDriver counts its boots, each of which ends in err.
type failingDriver struct {
	vmm.Driver
	emulated bool
	err      error
	boots    int
}

func (d *failingDriver) Info() vmm.Info { return vmm.Info{Emulated: d.emulated} }

func (d *failingDriver) Boot(context.Context, vmm.Config) (vmm.VM, error) {
	d.boots++
	return nil, d.err
}

func TestOnlyAnEmulatedPanicIsBootedAgainAndOnlyOnce(t *testing.T) {
	panicked := errors.New("Kernel panic - not syncing: Fatal exception in interrupt")
	for _, c := range []struct {
		driver failingDriver
		boots  int
	}{
		{failingDriver{emulated: true, err: panicked}, 2},
		{failingDriver{emulated: false, err: panicked}, 1},
		{failingDriver{emulated: true, err: errors.New("no kernel")}, 1},
	} {
		_, err := Start(t.Context(), Options{Driver: &c.driver, Config: vmm.Config{Dir: t.TempDir()}})
		if !errors.Is(err, c.driver.err) || c.driver.boots != c.boots {
			t.Errorf("emulated %t, %q: got %d boots and %v, want %d", c.driver.emulated, c.driver.err, c.driver.boots, err, c.boots)
		}
	}
}
