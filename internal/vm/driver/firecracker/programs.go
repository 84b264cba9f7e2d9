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

// A release of Firecracker reads only its own snapshots. So the build that makes one is kept, by its hash.

func keptProgram(programs, hash string) string { return filepath.Join(programs, hash, "firecracker") }

// hashOf does not hold the program in memory, which a suspended sandbox's shim would keep.
func hashOf(program string) (string, error) {
	f, err := os.Open(program)
	if err != nil {
		return "", err
	}
	sum := sha256.New()
	_, err = io.Copy(sum, f)
	return fmt.Sprintf("%x", sum.Sum(nil)), errors.Join(err, f.Close())
}

// keepProgram reads the running program, since the node's may have been replaced by now.
func (v *vm) keepProgram(snapshot string) error {
	if v.config.Programs == "" {
		return nil
	}
	hash := filepath.Base(filepath.Dir(v.program))
	if v.program != keptProgram(v.config.Programs, hash) {
		running := fmt.Sprintf("/proc/%d/exe", v.process.PID())
		var err error
		if hash, err = hashOf(running); err == nil {
			err = keep(keptProgram(v.config.Programs, hash), running)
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

func keep(path, program string) error {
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

// programOf returns the build that made a snapshot. installed is the node's own.
func programOf(snapshot, programs, installed string) (string, error) {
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
	kept := keptProgram(programs, string(hash))
	if _, err := os.Stat(kept); err == nil {
		return kept, nil
	}
	if own, err := hashOf(installed); err != nil || own == string(hash) {
		return installed, err
	}
	return "", fmt.Errorf("the snapshot was made by another build of Firecracker: copy %s from the node that made it", kept)
}
