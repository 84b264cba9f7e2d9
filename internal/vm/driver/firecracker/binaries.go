package firecracker

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/agentvm/agentvm/internal/sys/atomicfile"
	"github.com/agentvm/agentvm/internal/vm/driver"
)

// archivedBinary is where the Firecracker binary with a given hash is kept. A release reads only the snapshots that it made, so a
// snapshot needs that binary after an upgrade.
func archivedBinary(programs, hash string) string {
	return filepath.Join(programs, hash, "firecracker")
}

// hashOf streams the file, because a suspended sandbox's shim would hold on to a buffer of the binary's size.
func hashOf(program string) (string, error) {
	f, err := os.Open(program)
	if err != nil {
		return "", err
	}
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	return fmt.Sprintf("%x", sum.Sum(nil)), errors.Join(err, f.Close())
}

// archiveBinary archives the running binary and records its hash in the snapshot. The installed binary may be newer by now.
func (v *vm) archiveBinary(snapshot string) error {
	if v.config.Programs == "" {
		return nil
	}
	hash := filepath.Base(filepath.Dir(v.program))
	if v.program != archivedBinary(v.config.Programs, hash) {
		running := fmt.Sprintf("/proc/%d/exe", v.process.PID())
		var err error
		hash, err = hashOf(running)
		if err == nil {
			err = copyIfMissing(archivedBinary(v.config.Programs, hash), running)
		}
		if v.process.Exited() {
			return v.process.Err()
		}
		if err != nil {
			return fmt.Errorf("keep a copy of Firecracker: %w", err)
		}
	}
	return os.WriteFile(filepath.Join(snapshot, driver.ProgramFile), []byte(hash), 0o400)
}

func copyIfMissing(path, program string) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	f, err := os.Open(program)
	if err != nil {
		return err
	}
	return errors.Join(atomicfile.Write(path, f, 0o755), f.Close())
}

// binaryForSnapshot returns the Firecracker binary that made a snapshot: an archived copy, or the installed binary.
func binaryForSnapshot(snapshot, programs, installed string) (string, error) {
	hash, err := os.ReadFile(filepath.Join(snapshot, driver.ProgramFile))
	if errors.Is(err, fs.ErrNotExist) {
		return installed, nil
	}
	if err != nil {
		return "", err
	}
	if !regexp.MustCompile(`^[0-9a-f]{64}$`).Match(hash) {
		return "", errors.New("the snapshot's record of its VMM is damaged")
	}
	kept := archivedBinary(programs, string(hash))
	if _, err := os.Stat(kept); err == nil {
		return kept, nil
	}
	if installedHash, err := hashOf(installed); err != nil || installedHash == string(hash) {
		return installed, err
	}
	return "", fmt.Errorf("the snapshot was made by another build of Firecracker: copy %s from the node that made it", kept)
}
