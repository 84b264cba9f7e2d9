package network

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
)

func TestReadNodeFindsWhatIsOnLink(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this makes a network namespace, which needs root")
	}
	n, err := New()
	if err != nil {
		t.Fatal(err)
	}
	defer n.Close() //nolint:errcheck // The namespace has nothing to undo.
	if err := n.Do(func() error {
		changes, err := WatchNode()
		if err != nil {
			return err
		}
		defer changes.Close()
		ip := exec.Command("ip", "-batch", "-")
		ip.Stdin = strings.NewReader(`link add lan type veth peer name far
			link set far up
			link set lan up
			address add 203.0.113.5/25 dev lan
			address add 2001:db8:1::5/128 dev lan nodad
			route add 2001:db8:1::/64 dev lan
			route add 2001:db8:2::7/128 dev lan table 7
			route add local 2001:db8:3::/64 dev lo
			route add 2001:db8:4::/64 via 2001:db8:1::1
			route add 198.51.100.0/24 via 203.0.113.1
			route add 128.0.0.0/1 dev lan
			route add 2000::/3 dev lan
			route add default dev lan
			tuntap add vpn mode tun
			link set vpn up
			route add 192.0.2.0/24 dev vpn
		`)
		if output, err := ip.CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		node, err := ReadNode()
		const want = "{[203.0.113.5 2001:db8:1::5] [203.0.113.0/25 2001:db8:1::/64 2001:db8:1::5/128 2001:db8:2::7/128 2001:db8:3::/64]}"
		if got := fmt.Sprint(node); got != want || !changes.Take() {
			t.Errorf("got %s, or the watcher heard nothing", got)
		}
		return err
	}); err != nil {
		t.Fatal(err)
	}
}
