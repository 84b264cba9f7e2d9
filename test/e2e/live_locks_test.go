//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
)

func TestLiveLocksHoldBetweenContainersAndTheHost(t *testing.T) {
	likeRunc(t, func(r *rig) {
		f := r.folder()
		first := f.mounted()
		a, beside, b, host := first.user(), first.user(), f.mounted().user(), f.onHost()
		everyone := []*user{a, beside, b, host}
		for _, u := range everyone {
			u.does("open f file rw; open d . r")
		}
		for _, holder := range []*user{a, host} {
			holder.does("flock f w; flock d w; lock f w 10 10; lock f r 30 10")
			for _, u := range everyone {
				if u != holder {
					u.does("flock f r -> EAGAIN; flock d r -> EAGAIN; lock f r 19 2 -> EAGAIN; test-lock f r 0 0 -> true 10 10")
					u.does("lock f w 39 1 -> EAGAIN; lock f r 20 20; lock f u 0 0")
				}
			}
			holder.does("flock f u; flock d u; lock f u 0 0")
		}

		// The lock on the host lasts until the guest's last process releases it. Closing any descriptor of the file releases it.
		a.does("lock f r 0 10; flock f r")
		beside.does("lock f r 5 10; flock f r")
		a.does("open again file r; close again; flock f u")
		b.does("lock f w 0 5; lock f w 5 1 -> EAGAIN; flock f w -> EAGAIN")
		b.begin("wait-lock f w 0 0")
		beside.does("close f")
		r.equal("the waiter's answer", b.answer(), "ok")
		b.does("close f")

		times := max(scaled(50), 10)
		r.write(f.dir+"/counter", "0")
		together(everyone, func(int) string { return fmt.Sprint("count lock counter ", times) })
		r.equal("the counter", read(f.dir+"/counter"), fmt.Sprint(len(everyone)*times))

		a.does("flock f w; lock f w 0 0")
		b.does("open f file rw")
		b.begin("wait-flock f w")
		host.begin("wait-lock f w 0 0")
		if r.runtime == runc {
			first.kill(syscall.SIGKILL)
		} else {
			r.check(syscall.Kill(r.sandbox(first.ID()).VMMPID, syscall.SIGKILL))
		}
		r.equal("the answers once the holder is killed", b.answer()+" "+host.answer(), "ok ok")
	})
}

func TestLiveLocksOutlastASuspendAndACheckpoint(t *testing.T) {
	r := onAgentvm(t)
	f := r.folder()
	host := f.onHost()
	host.does("open f file rw; open other other rw; flock other w")
	name := r.detach("--network", "none", "-v", f.dir+":/w", "-v", beside("fileprobe")+":/fileprobe:ro", "-w", "/w", busybox, "sh", "-c",
		`(printf 'open f file rw\nflock f w\nlock f w 5 5\nopen g other rw\nwait-flock g w\n'; sleep 100000) | /fileprobe >answers`)
	answered := func(count int) {
		r.Helper()
		r.within(10*time.Second, "the container answers", func() bool { return read(f.dir+"/answers") == strings.Repeat("ok\n", count) })
	}
	const refused = "flock f r -> EAGAIN; test-lock f r 0 0 -> true 5 5"
	answered(4)
	r.suspend(name) // A process that waits for a lock does not block a suspend.
	host.does(refused)

	r.must("nerdctl", "checkpoint", "create", name, "locked")
	r.must("nerdctl", "stop", "-t", "0", name)
	host.does("lock f w 0 0; flock f w")
	r.fails([]string{"nerdctl", "start", "--checkpoint", "locked", name}, "/w/file", "another container or program has it now")
	host.does("lock f u 0 0; flock f u")
	saved, err := os.Stat(f.dir + "/file")
	r.check(err)
	r.check(os.Chtimes(f.dir+"/file", time.Time{}, saved.ModTime().Add(time.Second)))
	r.fails([]string{"nerdctl", "start", "--checkpoint", "locked", name}, "/w/file", "has changed since")
	r.check(os.Chtimes(f.dir+"/file", time.Time{}, saved.ModTime()))
	r.must("nerdctl", "start", "--checkpoint", "locked", name)
	host.does(refused + "; flock other u")
	answered(5)
}

// inserter commits one row at a time, and prints how many commits were acknowledged. It stops at an error.
const inserter = `
import os, sqlite3, sys, time
mode, name, rows = sys.argv[1], sys.argv[2], int(sys.argv[3])
open(f"{mode}.{name}.ready", "w").close()
while sum(f.startswith(mode + ".") and f.endswith(".ready") for f in os.listdir()) < 3:
    time.sleep(0.02)
done = 0
try:
    db = sqlite3.connect(mode + ".db", timeout=600, isolation_level=None)
    db.execute("pragma journal_mode=" + mode)
    db.execute("pragma mmap_size=1000000")
    while done < rows:
        db.execute("insert into t values (?)", (name,))
        done += 1
    db.close()
except sqlite3.OperationalError as error:
    print(error, file=sys.stderr)
print(done)
`

func TestLiveSQLiteLosesNoCommit(t *testing.T) { sqliteRace(t, max(scaled(30), 10), "delete", "wal") }

func TestLongLiveSQLiteLosesNoCommitInAnyMode(t *testing.T) {
	takesMinutes(t)
	sqliteRace(t, 200, "delete", "truncate", "persist", "memory", "off", "wal")
}

// sqliteRace makes two containers and the host insert into one database. A runc container stands for the host's program.
func sqliteRace(t *testing.T, rows int, modes ...string) {
	likeRunc(t, func(r *rig) {
		dir := r.TempDir()
		start := func(r *rig) *task { return r.startWith(cio.NullIO, python, bind(dir, "/w"), oci.WithProcessCwd("/w")) }
		host := start(&rig{T: r.T, ctx: r.ctx, runtime: runc})
		writers := []*task{start(r), start(r), host}
		query := func(mode, statements string) string {
			return r.succeeded(statements, host.try("python3", "-c", `import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
print(*(value for s in sys.argv[2].split(";") for row in db.execute(s) for value in row))`, mode+".db", statements))
		}
		for _, mode := range modes {
			query(mode, "pragma journal_mode="+mode+"; create table t (writer)")
			var ends []func() string
			for _, w := range writers {
				var stdout, stderr buffer
				p := w.add(into(&stdout, &stderr), false, "python3", "-c", inserter, mode, w.ID(), fmt.Sprint(rows))
				r.check(p.Start(r.ctx))
				ends = append(ends, func() string {
					r.equal("the status", r.wait(p), 0)
					r.within(5*time.Second, "the writer reports", func() bool { return stdout.String() != "" })
					r.Logf("%s: %s committed %s %s", mode, w.ID(), strings.TrimSpace(stdout.String()), stderr.String())
					return strings.TrimSpace(stdout.String())
				})
			}
			want, statements, finished := "ok", "pragma integrity_check", 0
			for i, end := range ends {
				acknowledged := end()
				want, statements = want+" "+acknowledged, statements+"; select count(*) from t where writer = '"+writers[i].ID()+"'"
				if acknowledged == fmt.Sprint(rows) {
					finished++
				}
			}
			r.equal("the check and the rows in the mode "+mode, query(mode, statements), want)
			if finished == 0 || finished < len(writers) && mode != "wal" {
				r.Errorf("%d writers finished in the mode %s", finished, mode)
			}
		}
	})
}

func TestLiveMappingsLoseNothing(t *testing.T) {
	r := onAgentvm(t)
	f := r.folder()
	r.write(f.dir+"/file", strings.Repeat(".", 8192))
	a, b, host := f.mounted().user(), f.mounted().user(), f.onHost()
	for _, u := range []*user{a, b} {
		u.does("open f file rw; open lock lock rw")
	}
	host.does("open lock lock rw; open f file rw; map f 8192")
	a.does("map f 8192 -> EAGAIN")
	host.does("unmap f; close f")

	a.does("map f 8192; lock f r 100 1; poke f 0 a")
	b.does("map-to-read f 8192; allow-writes f -> EAGAIN; lock f r 0 1 -> EAGAIN")
	// These writes cannot be refused, and go to the page that the guest has dirtied.
	host.does("open f file rw; map f 8192; poke f 1 m")
	a.does("poke f 2 a")
	host.does("write f 3 w")
	b.does("write f 4 b")

	// A lock on another file orders the users of the mapping.
	a.does(`flock lock w; peek f 0 6 -> "amawb."; poke f 5 A; poke f 4096 A; flock lock u`)
	host.does(`flock lock w; peek f 0 6 -> "amawbA"; poke f 4097 M; flock lock u`)
	a.does(`flock lock w; peek f 4096 2 -> "AM"; poke f 8191 z; unmap f`)
	host.does("unmap f; close f")
	b.does("lock f w 0 100; lock f w 100 1 -> EAGAIN")
	a.does("close f")
	b.does(`allow-writes f; peek f 8191 1 -> "z"; poke f 6 B; unmap f`)
	r.equal("the file", strings.ReplaceAll(read(f.dir+"/file"), ".", ""), "amawbABAMz")

	// The host grows a file that the guest has mapped beyond its end, and the guest then grows it too.
	r.write(f.dir+"/grown", "..")
	a.does("flock lock w; open g grown rw; map g 8192; poke g 0 a; flock lock u")
	host.does("open g grown rw; append g host -> 6")
	a.does(`flock lock w; read g -> "a.host"; flock lock u`)
	host.does("append g + -> 7")
	a.does(`flock lock w; peek g 0 1 -> "a"; poke g 1 b; peek g 0 7 -> "abhost+"; truncate g 100; flock lock u`)
	host.does("write g 4096 far")
	a.does(`flock lock w; peek g 4096 3 -> "far"; unmap g`)
	r.equal("the grown file", strings.ReplaceAll(read(f.dir+"/grown"), "\x00", ""), "abhost+far")
}

func TestLiveAppendsArriveWhole(t *testing.T) {
	likeRunc(t, func(r *rig) {
		f := r.folder()
		users := []*user{f.mounted().user(), f.mounted().user(), f.onHost()}
		// The second size takes several requests.
		for size, times := range map[int]int{100: max(scaled(300), 100), 600_000: 4} {
			for _, u := range users {
				u.does(fmt.Sprint("open f log", size, " a"))
			}
			together(users, func(i int) string { return fmt.Sprint("lines f ", i, " ", size, " ", times) })
			log := read(fmt.Sprint(f.dir, "/log", size))
			for i := range users {
				r.equal(fmt.Sprint("the whole lines of ", size, " bytes"), strings.Count(log, strings.Repeat(fmt.Sprint(i), size-1)+"\n"), times)
			}
			r.equal("the size", len(log), len(users)*size*times)
			r.check(os.Remove(fmt.Sprint(f.dir, "/log", size)))
		}
	})
}
