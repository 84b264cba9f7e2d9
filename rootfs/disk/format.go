// Package disk creates the files that guests use as disks, and stores volumes, which are named disks. Once a guest may have
// written to a disk, the host neither mounts nor parses it.
package disk

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/settings"
)

// The sizes that a disk can have.
const (
	MinSize = int64(settings.SmallestDisk)
	MaxSize = int64(settings.LargestDisk)
)

const (
	blockSize = 4096
	// Without resize_inode, and with sparse_super2, there is little to write however large the disk is.
	// metadata_csum is left out, because checksumming a directory's block for each new file takes a tenth of the time.
	features = "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,sparse_super,sparse_super2," +
		"large_file,huge_file,dir_nlink,extra_isize,uninit_bg"
	extended = "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=1,packed_meta_blocks=1,root_owner=0:0"
	// prezeroed keeps the guest from filling the inode tables with zeros, which would take 3% of the size on the host.
	prezeroed = "assume_storage_prezeroed"
)

// FindMkfs returns the path of mkfs.ext4. It also looks in the sbin directories, which a daemon's PATH may lack.
func FindMkfs() (string, error) {
	for _, name := range []string{"mkfs.ext4", "/usr/sbin/mkfs.ext4", "/sbin/mkfs.ext4"} {
		if path, err := exec.LookPath(name); err == nil {
			return path, nil
		}
	}
	return "", errors.New("mkfs.ext4 is not on the PATH, or in /usr/sbin or /sbin: install e2fsprogs")
}

// CheckSize returns an error for a size that Format would refuse.
func CheckSize(size int64) error {
	if size < MinSize || size > MaxSize {
		return fmt.Errorf("a disk's size must be from %s to %s, not %s", settings.SmallestDisk, settings.LargestDisk, settings.Size(size))
	}
	return nil
}

// Format creates a sparse file that contains an empty ext4 filesystem, with size rounded down to whole blocks. path must not
// exist, and appears only when the file is complete.
func Format(ctx context.Context, path string, size int64) error { return format(ctx, path, size, 64) }

// FormatSmall is like Format, but makes a smaller journal, which is slower.
func FormatSmall(ctx context.Context, path string, size int64) error {
	return format(ctx, path, size, 8)
}

func format(ctx context.Context, path string, size, journalMiB int64) error {
	if err := CheckSize(size); err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name()) //nolint:errcheck // It is gone once it has been renamed.
	if err := errors.Join(f.Truncate(size-size%blockSize), f.Close()); err != nil {
		return err
	}
	if err := mkfs(ctx, f.Name(), size, journalMiB); err != nil {
		return fmt.Errorf("format %s: %w", path, err)
	}
	if err := unix.Renameat2(unix.AT_FDCWD, f.Name(), unix.AT_FDCWD, path, unix.RENAME_NOREPLACE); err != nil {
		return &fs.PathError{Op: "create", Path: path, Err: err}
	}
	return nil
}

func mkfs(ctx context.Context, path string, size, journalMiB int64) error {
	program, err := FindMkfs()
	if err != nil {
		return err
	}
	run := func(options string) ([]byte, error) {
		// Make twice the default number of inodes, for trees of small files.
		// With all block groups in one flex group, the guest fills the disk from its start, and so reuses the blocks that it frees.
		args := []string{"-q", "-F", "-b", fmt.Sprint(blockSize), "-I", "256", "-i", "8192", "-m", "0", "-G", "32768"}
		if size >= journalMiB<<27 { // The journal of a large disk would otherwise grow to take 1 GiB on the host.
			args = append(args, "-J", fmt.Sprint("size=", journalMiB))
		}
		cmd := exec.CommandContext(ctx, program, append(args, "-O", features, "-E", options, "--", path)...)
		// Ignore the host's mke2fs.conf, which suits the host's kernel and not the guest's.
		cmd.Env = []string{"MKE2FS_CONFIG=/dev/null", "LC_ALL=C"}
		return cmd.CombinedOutput()
	}
	output, err := run(extended + "," + prezeroed + "=1")
	if err != nil && bytes.Contains(output, []byte(prezeroed)) {
		output, err = run(extended) // e2fsprogs before 1.47 lacks the option.
	}
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case bytes.Contains(output, []byte("No space left on device")):
		err = unix.ENOSPC
	}
	return fmt.Errorf("%s: %w: %s", program, err, bytes.Join(bytes.Fields(output), []byte(" ")))
}
