package writeback

import (
	"bytes"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/rootfs/share"
)

var (
	seeds = flag.Int("seeds", 4, "how many random workloads each property test tries")
	steps = flag.Int("steps", 100, "how many steps a random workload has")
)

// ext4 returns the directory of a new ext4 filesystem, which reuses inode numbers as a guest's disk does. It returns "" on a
// machine that has no loop device.
func ext4(t *testing.T) string {
	dir := t.TempDir()
	mount := exec.Command("sh", "-ec", "mkdir disk; mkfs.ext4 -q -O ^has_journal file 1G; mount -o loop,noinit_itable file disk")
	mount.Dir = dir
	if output, err := mount.CombinedOutput(); err != nil {
		t.Logf("the guest's disk is a tmpfs: %v: %s", err, output)
		return ""
	}
	t.Cleanup(func() { _ = unix.Unmount(dir+"/disk", unix.MNT_DETACH) })
	return dir + "/disk"
}

// forEachSeed runs a test on a started root or, for every fourth seed, a volume.
func forEachSeed(t *testing.T, test func(*workload)) {
	disk := ext4(t)
	for seed := range *seeds {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			dir := disk
			if disk != "" {
				dir = fmt.Sprint(disk, "/", seed)
				t.Cleanup(func() { _ = os.RemoveAll(dir) })
				_ = os.Mkdir(dir, 0o755) // newRig fails without it.
			}
			r := newRig(t, seed%4 == 3, dir)
			r.start(share.Basis{}, true)
			test(newWorkload(r, seed))
		})
	}
}

// burst makes a few changes between two rounds.
func (w *workload) burst() (count int) {
	count = 1 + w.IntN(pick(w, 3, 10, 30))
	w.betweenRounds(func() {
		for range count {
			w.step()
		}
	})
	return count
}

func (w *workload) barrier() {
	w.Helper()
	w.sync(All, true)
	w.checkSame()
}

func (w *workload) sync(urgency Urgency, pull bool) {
	w.Helper()
	err := w.set.Sync(urgency, pull)
	sent, received := w.takeTraffic()
	w.logf("round of urgency %d: the guest sends %v, and the host %v", urgency, sent, received)
	w.repairs, w.imports = w.repairs+sent.repairs(), w.imports+len(received.paths(changes...))
	w.check(err)
}

// round is a round of any urgency, after which files that are open may still differ.
func (w *workload) round() {
	if urgency := pick(w, Background, Closed, All, All); urgency == All {
		w.barrier()
	} else {
		w.sync(urgency, false)
	}
}

func TestHostHasTheGuestsFilesAtEachBarrier(t *testing.T) {
	forEachSeed(t, func(w *workload) {
		for done := 0; done < *steps; w.round() {
			done += w.burst()
		}
		w.barrier()
		w.equal("the repairs, which follow a change that the host could not apply", w.repairs, 0)
		w.equal("the changes that the host took for its own", w.imports, 0)
	})
}

func TestGuestHasTheHostsFilesAtEachBarrier(t *testing.T) {
	forEachSeed(t, func(w *workload) {
		for done := 0; done < *steps; {
			done += w.burst()
			w.barrier()
			var path string
			var content []byte
			w.betweenRounds(func() { path, content = w.copyIn() })
			w.barrier()
			w.check(at(w.guest.view, path, func(short string) error {
				got, err := os.ReadFile(short)
				w.equal("whether the guest has the file that was copied in", bytes.Equal(got, content), true)
				return err
			}))
		}
		w.equal("the repairs", w.repairs, 0)
	})
}

func TestSidesAgreeAfterBothHaveChangedTheSameFiles(t *testing.T) {
	forEachSeed(t, func(w *workload) {
		for done := 0; done < *steps; w.barrier() {
			done += w.burst()
			w.betweenRounds(func() { w.copyIn() })
		}
	})
}

func TestRoundsThatRunBesideTheWorkloadLoseNothing(t *testing.T) {
	forEachSeed(t, func(w *workload) {
		for range 4 {
			var stop atomic.Bool
			var rounds sync.WaitGroup
			rounds.Go(func() {
				for n := 0; !stop.Load(); n++ {
					if err := w.set.Sync(Urgency(n%3), true); err != nil {
						w.Errorf("a round has failed: %s", shorten(err.Error()))
						return
					}
				}
			})
			func() {
				defer rounds.Wait()
				defer stop.Store(true)
				for range *steps / 4 {
					w.step()
				}
			}()
			w.barrier()
		}
	})
}

// restart starts both sides again with the files that they have.
func (w *workload) restart(winner share.Winner) {
	w.logf("start with the winner %d", winner)
	w.start(share.Basis{Winner: winner}, false)
	w.barrier()
}

func TestComparisonMakesTheSidesEqualWhoeverWins(t *testing.T) {
	forEachSeed(t, func(w *workload) {
		w.ignoreLinks = true // A listing does not say which names are the same file.
		for done := 0; done < *steps; {
			done += w.burst()
			w.barrier()
			w.stop()
			winner := pick(w, share.HostWins, share.GuestWins, share.DiskWins, share.NewerWins, share.NewerWinsAfterStop)
			done += w.burst()
			w.closeAll()
			w.copyIn()
			guest, host := w.describe(w.guest), w.describe(w.host)
			w.restart(winner)
			switch winner {
			case share.GuestWins:
				w.checkEqual("the guest's files before the start", guest, "those after it", w.describe(w.guest))
			case share.HostWins:
				w.checkEqual("the host's files before the start", host, "those after it", w.describe(w.host))
			}
		}
	})
}
