package writeback

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

// nextTick returns a time that is after the time of every file so far, and not after that of any later change.
func (r *rig) nextTick() int64 {
	var now, coarse unix.Timespec
	r.check(unix.ClockGettime(unix.CLOCK_REALTIME, &now))
	r.eventually("the clock has ticked", func() bool {
		return unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &coarse) == nil && coarse.Nano() > now.Nano()
	})
	return coarse.Nano()
}

func TestComparisonAtAStartChoosesTheRightCopy(t *testing.T) {
	// With lostByDisk, the host's change is one that the guest had sent before a crash. Otherwise it is a client's.
	const lostByDisk = "the disk has lost it"
	type outcomes = [5]string // by share.Winner: the host's, the guest's, the disk's, the newer, and the newer after a stop
	cases := map[string]struct {
		guest, host string
		want        outcomes
	}{
		"the guest has rewritten a file": {"echo guest >f", "", outcomes{"old", "guest", "guest", "guest", "guest"}},
		"the guest has removed a file":   {"rm f", "", outcomes{"old", "", "old", "", "old"}},
		"the guest has made a file":      {"echo guest >n", "", outcomes{"old", "old guest", "old guest", "old guest", "old guest"}},
		"a client has replaced a file":   {"", "rm f; echo host >f", outcomes{"host", "old", "old", "host", "host"}},
		"a client has removed a file":    {"", "rm f", outcomes{"", "old", "old", "old", ""}},
		"a client has made a file":       {"", "echo host >n", outcomes{"old host", "old", "old host", "old host", "old host"}},
		"a client's file has an old time": {
			"echo guest >f", "echo host >f; touch -d @5 f", outcomes{"host", "guest", "guest", "host", "host"},
		},
		"the disk is behind with a rewrite": {lostByDisk, "echo newer >f", outcomes{"newer", "old", "old", "newer", "newer"}},
		"the disk is behind with a file": {
			lostByDisk, "echo newer >n", outcomes{"old newer", "old", "old newer", "old newer", "old newer"},
		},
		"the disk lacks a file's data": {
			"touch -r f ../t; : >f; touch -r ../t f; rm ../t", "", outcomes{"old", "", "", "old", "old"},
		},
	}
	for winner := range len(outcomes{}) {
		r := started(t)
		for name := range cases { // Each case has a directory.
			r.check(os.Mkdir(r.guest.view+"/"+name, 0o755), os.WriteFile(r.guest.view+"/"+name+"/f", []byte("old\n"), 0o644))
		}
		r.barrier()
		r.stop()
		r.nextTick()
		for name, c := range cases {
			if c.guest == lostByDisk {
				r.sh(r.host.view+"/"+name, c.host)
			}
		}
		basis := share.Basis{Winner: share.Winner(winner), Written: r.nextTick()}
		r.nextTick()
		for name, c := range cases {
			if c.guest != lostByDisk {
				r.sh(r.guest.view+"/"+name, c.guest)
				r.sh(r.host.view+"/"+name, c.host)
			}
		}
		r.start(basis, false)
		r.checkSame()
		for name, c := range cases {
			r.equal(fmt.Sprint(name, ", with the winner ", winner), r.sh(r.guest.view+"/"+name, "echo $(cat * 2>/dev/null)"), c.want[winner])
		}
		r.stop()
	}
}

func TestComparisonTreatsTheImagesFilesAsTheOldest(t *testing.T) {
	for winner, want := range map[share.Winner]string{
		share.HostWins: "host the image's d/b", share.GuestWins: "the image's c", share.DiskWins: "host", share.NewerWins: "host",
	} {
		r := newRig(t, false, "")
		r.sh(r.guest.view, "rm d/b")
		r.sh(r.host.view, "echo host >c")
		r.start(share.Basis{Winner: winner, Written: r.nextTick()}, false)
		r.checkSame()
		r.equal(fmt.Sprint("the files with the winner ", winner), r.sh(r.guest.view, "echo $(cat c d/b 2>/dev/null)"), want)
		r.stop()
	}
}

func TestEqualCopiesExchangeNoFile(t *testing.T) {
	r := started(t)
	r.sentForScript("mkdir -p n/m; seq 99 >n/m/file; ln -s file n/m/link; mkfifo fifo; rm -r a/b; chmod 600 d/b")
	r.stop()
	r.start(share.Basis{Winner: share.NewerWins}, false)
	r.barrier()
	sent, received := r.takeTraffic()
	r.equal("the changes", append(sent.paths(changes...), received.paths(changes...)...), "[]")
}

func TestNewDiskGetsTheHostsLayer(t *testing.T) {
	for _, isVolume := range []bool{false, true} {
		r := newRig(t, isVolume, "")
		r.sh(r.host.view, "rm -rf a/b d; mkdir -p d n/m; seq 99999 >n/m/one; ln n/m/one two; mkfifo fifo; truncate -s 3M d/sparse")
		r.start(share.Basis{Winner: share.NewerWins}, true)
		r.checkSame()
		w := r.writer("two")
		r.sentFor(func() { r.check(w.writeAt([]byte("under both names"), 0)) })
		r.stop()
	}
}

func TestTemporaryNameOfAKilledServerIsRemoved(t *testing.T) {
	r := newRig(t, true, "")
	r.sh(r.host.view, "touch .agentvm-incoming-X")
	r.start(share.Basis{}, false)
	r.barrier()
	left, err := os.ReadDir(r.host.view)
	r.check(err)
	r.equal("the files", left, "[]")
}
