package rootfs

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/rootfs/share"
	"github.com/agentvm/agentvm/test/fixtures"
)

func openRecord(t *testing.T, disk string) *Record {
	t.Helper()
	r, err := OpenRecord(disk)
	fixtures.Must(t, err)
	t.Cleanup(r.Close)
	return r
}

func TestRecordSaysWhichCopyToBelieve(t *testing.T) {
	content := func(complete bool, boot string) string {
		return fmt.Sprintf(`{"version":1,"complete":%t,"boot":%q,"started":true}`, complete, boot)
	}
	for name, c := range map[string]struct {
		noDisk bool
		record string
		want   share.Winner
	}{
		"a first start":                         {noDisk: true, want: share.HostWins},
		"a disk that is gone after a crash":     {noDisk: true, record: content(false, bootID()), want: share.HostWins},
		"a disk that was never written back":    {want: share.DiskWins},
		"a record that a power loss has zeroed": {record: "\x00\x00\x00", want: share.DiskWins},
		"a clean stop":                          {record: content(true, bootID()), want: share.HostWins},
		"a clean stop and a reboot":             {record: content(true, "another"), want: share.NewerWinsAfterStop},
		"a crash":                               {record: content(false, bootID()), want: share.NewerWins},
		"a crash of the host":                   {record: content(false, "another"), want: share.NewerWins},
	} {
		disk := t.TempDir() + "/disk"
		if !c.noDisk {
			fixtures.Write(t, disk, nil)
		}
		if c.record != "" {
			fixtures.Write(t, recordOf(disk), []byte(c.record))
		}
		r := openRecord(t, disk)
		fixtures.Equal(t, "the winner after "+name, r.Basis.Winner, c.want)
		fixtures.Equal(t, "whether it has run after "+name, r.HasRun, strings.Contains(c.record, "started"))
	}
}

func TestRecordFollowsTheRunsOfADisk(t *testing.T) {
	disk := t.TempDir() + "/disk"
	r := openRecord(t, disk)
	fixtures.Write(t, disk, nil)
	reopen := func(after string, want share.Winner) {
		r.Close()
		r = openRecord(t, disk)
		fixtures.Equal(t, "the winner after "+after, r.Basis.Winner, want)
		fixtures.Equal(t, "the record's size", len(fixtures.Read(t, recordOf(disk))), recordSize)
	}
	reopen("a create without a start", share.HostWins)
	fixtures.Equal(t, "whether it has run", r.HasRun, false)
	fixtures.Must(t, r.MarkRunning([]string{"data"}))
	reopen("a crash", share.NewerWins)
	fixtures.Equal(t, "whether it has run", r.HasRun, true)
	fixtures.Equal(t, "the volumes", r.Volumes(), []string{"data"})
	reopen("a start that failed after a crash", share.NewerWins)
	fixtures.Must(t, r.MarkComplete())
	written := time.Unix(1700000000, 0)
	fixtures.Must(t, os.Chtimes(r.File().Name(), written, written))
	reopen("a clean stop", share.HostWins)
	fixtures.Equal(t, "the time of the last write", r.Basis.Written, written.UnixNano())

	fixtures.Must(t, r.Clear())
	r.Close()
	fixtures.Equal(t, "the winner once it is cleared", openRecord(t, disk).Basis.Winner, share.DiskWins)
}

func TestRecordHasOneUser(t *testing.T) {
	disk := t.TempDir() + "/disk"
	first := openRecord(t, disk)
	if _, err := OpenRecord(disk); !errors.Is(err, ErrDiskInUse) {
		t.Errorf("a second user got %v", err)
	}
	first.Close()
	openRecord(t, disk)
}

func TestRecordOfALaterReleaseIsLeftAlone(t *testing.T) {
	disk, later := t.TempDir()+"/disk", []byte(`{"version":2}`)
	fixtures.Write(t, recordOf(disk), later)
	if _, err := OpenRecord(disk); !errors.Is(err, stored.ErrVersion) {
		t.Errorf("got %v", err)
	}
	fixtures.Equal(t, "the record", fixtures.Read(t, recordOf(disk)), later)
}

func TestStoredRecord(t *testing.T) {
	fixtures.Keep(t, "disk-record", func(t *testing.T, dir string) {
		fixtures.Must(t, os.Mkdir(dir+"/stopped", 0o700), os.Mkdir(dir+"/crashed", 0o700))
		fixtures.Must(t, openRecord(t, dir+"/stopped/disk").MarkComplete(), openRecord(t, dir+"/crashed/disk").MarkRunning([]string{"data"}))
	}, func(t *testing.T, dir string) {
		fixtures.Write(t, dir+"/stopped/disk", nil)
		fixtures.Write(t, dir+"/crashed/disk", nil)
		// The sample may have been written during this boot or an earlier one.
		if got := openRecord(t, dir+"/stopped/disk").Basis.Winner; got != share.HostWins && got != share.NewerWinsAfterStop {
			t.Errorf("the winner after a clean stop is %d", got)
		}
		crashed := openRecord(t, dir+"/crashed/disk")
		fixtures.Equal(t, "the winner after a crash", crashed.Basis.Winner, share.NewerWins)
		fixtures.Equal(t, "whether it has run", crashed.HasRun, true)
		fixtures.Equal(t, "the volumes", crashed.Volumes(), []string{"data"})
	})
}
