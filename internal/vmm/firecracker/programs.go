package firecracker

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"

	"github.com/agentvm/agentvm/internal/atomicfile"
	"github.com/agentvm/agentvm/internal/vmm"
)

// A release of Firecracker reads only its own snapshots. So the build that makes one is kept, by its hash.

func keptProgram(programs, hash string) string { return filepath.Join(programs, hash, "firecracker") }

func hashOf(program []byte) string { return fmt.Sprintf("%x", sha256.Sum256(program)) }

// keepProgram reads the running program, since the node's may have been replaced by now.
func (v *vm) keepProgram(snapshot string) error {
	if v.config.Programs == "" {
		return nil
	}
	hash := filepath.Base(filepath.Dir(v.program))
	if v.program != keptProgram(v.config.Programs, hash) {
		content, err := os.ReadFile(fmt.Sprintf("/proc/%d/exe", v.process.PID()))
		if v.process.Exited() {
			return v.process.Err()
		}
		if err != nil {
			return err
		}
		hash = hashOf(content)
		if err := keep(keptProgram(v.config.Programs, hash), content); err != nil {
			return fmt.Errorf("keep a copy of Firecracker: %w", err)
		}
	}
	return os.WriteFile(filepath.Join(snapshot, vmm.ProgramFile), []byte(hash), 0o400)
}

func keep(path string, content []byte) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(path, bytes.NewReader(content), 0o755)
}

// programOf returns the build that made a snapshot. installed is the node's own.
func programOf(snapshot, programs, installed string) (string, error) {
	hash, err := os.ReadFile(filepath.Join(snapshot, vmm.ProgramFile))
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
	if content, err := os.ReadFile(installed); err != nil || hashOf(content) == string(hash) {
		return installed, err
	}
	return "", fmt.Errorf("the snapshot was made by another build of Firecracker: copy %s from the node that made it", kept)
}
