package subnet

import (
	"encoding/json"
	"net/netip"
	"testing"

	"github.com/agentvm/agentvm/test/fixtures"
)

func TestStoredHookArgument(t *testing.T) {
	want := Wiring{
		Version: hookVersion, ID: "one", Subnet: netip.MustParsePrefix("10.89.0.0/16"), CNIPath: "/opt/cni/bin",
		Policies: []string{"public"}, Files: []string{"/run/agentvm/api/one@default/secrets"},
	}
	fixtures.Keep(t, "api-hook", func(t *testing.T, dir string) {
		content, err := json.Marshal(want)
		fixtures.Must(t, err)
		fixtures.Write(t, dir+"/argument.json", content)
	}, func(t *testing.T, dir string) {
		w, err := readWiring(string(fixtures.Read(t, dir+"/argument.json")))
		fixtures.Must(t, err)
		fixtures.Equal(t, "the wiring", w, want)
	})
}
