// Package snapshot stores running workloads so that another sandbox can restore them: as named templates, as checkpoints, and as
// the memory of a suspended sandbox that must outlast its shim.
package snapshot

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/cni-plugin/enforcer"
	"github.com/agentvm/agentvm/internal/sys/stored"
	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

const formatVersion = 1

// The parts that hold the file server's state. Only a checkpoint has SharesFile, and only a native root has ImagesFile.
const (
	SharesFile = "shares"
	ImagesFile = "images"
)

// Manifest describes a saved workload.
type Manifest struct {
	Version int `json:"version"`
	// Protocol is the wire.Version of the saved guest's agent.
	Protocol int       `json:"agent_protocol"`
	Created  time.Time `json:"created"`
	// Source names the container that was saved, and Container is its ID in the guest.
	Source    string `json:"source"`
	Container string `json:"container"`

	VMM      string       `json:"vmm"`
	Emulated bool         `json:"emulated"`
	CPU      CPU          `json:"cpu"`
	Shape    driver.Shape `json:"shape"`

	// Image is the digest of the image of a native or block root.
	Image string `json:"image,omitempty"`
	// Own lists the disk slots of the container's layers above the image, topmost first.
	Own []int `json:"own_layers,omitempty"`
	// Native is true for a native root, and WritesBack if the agent has wire.TreesService.
	Native     bool `json:"native_root,omitempty"`
	WritesBack bool `json:"writes_back,omitempty"`
	// SpentSlots are the slots of disks that the guest had, and that are not among the parts.
	SpentSlots []int `json:"spent_slots,omitempty"`
	Terminal   bool  `json:"terminal"`
	// Resources are the limits in the guest, as in an OCI spec.
	Resources json.RawMessage `json:"resources"`
	// Binds are the container's mount points for shares and volumes, parents first.
	Binds []string `json:"binds"`
	// DiskVolumes are the Binds that are anonymous volumes on the writable disk.
	DiskVolumes []string         `json:"disk_volumes,omitempty"`
	Lineage     enforcer.Lineage `json:"lineage"`

	Parts []Part `json:"parts"`
}

// Part is one file of a saved workload.
type Part struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	// path is the source file. It is set only while the workload is being saved.
	path string
}

// CPU describes the processor that the guest detected at boot.
type CPU struct {
	Model    string   `json:"model"`
	Features []string `json:"features"`
}

func thisCPU() CPU {
	info := driver.CPU()
	var model []string
	for _, field := range []string{"vendor_id", "cpu family", "model", "CPU implementer", "CPU part"} {
		if value := info[field]; value != "" {
			model = append(model, field+" "+value)
		}
	}
	return CPU{strings.Join(model, ", "), strings.Fields(info["flags"] + " " + info["Features"])}
}

// Describe fills in the manifest for a snapshot that a driver has taken on this node. The files must not change until they are
// stored.
func (m *Manifest) Describe(driver driver.Info, snapshot string, disks driver.Disks) error {
	m.Version, m.Protocol, m.Created = formatVersion, wire.Version, time.Now().UTC()
	m.VMM, m.Emulated, m.CPU = driver.Name, driver.Emulated, thisCPU()
	entries, err := os.ReadDir(snapshot)
	for _, entry := range entries {
		err = errors.Join(err, m.Add(entry.Name(), filepath.Join(snapshot, entry.Name())))
	}
	for slot, d := range disks {
		if d != "" {
			err = errors.Join(err, m.Add(wire.SlotName(slot), string(d)))
		}
	}
	return err
}

// Add records the file at path as a part.
func (m *Manifest) Add(name, path string) error {
	info, err := os.Stat(path)
	if err == nil {
		m.Parts = append(m.Parts, Part{name, info.Size(), path})
	}
	return err
}

// slot returns the part's disk slot, if the part is a disk.
func (p Part) slot() (slot int, isDisk bool) {
	for slot := range wire.Slots {
		if p.Name == wire.SlotName(slot) {
			return slot, true
		}
	}
	return 0, false
}

// writable reports whether a guest writes to the part, which therefore cannot be shared.
func (p Part) writable() bool {
	slot, isDisk := p.slot()
	return isDisk && wire.IsWritableSlot(slot)
}

func (m *Manifest) read(content []byte) error {
	if err := stored.Decode("it", content, formatVersion, m); err != nil {
		return err
	}
	return m.check()
}

// check refuses a manifest whose parts cannot make a VM.
func (m *Manifest) check() error {
	sizes, writable := map[string]int64{}, 0
	for _, p := range m.Parts {
		_, isDisk := p.slot()
		_, repeated := sizes[p.Name]
		known := slices.Contains([]string{driver.StateFile, driver.MemoryFile, driver.ProgramFile, SharesFile, ImagesFile}, p.Name)
		if repeated || !isDisk && !known {
			return fmt.Errorf("it is damaged: it has a part %q", p.Name)
		}
		sizes[p.Name] = p.Size
		if p.writable() {
			writable++
		}
	}
	// A VM keeps the root disk that it came with, even if its container has fallen back to a shared root.
	needsDisk := m.Image != "" || m.Shape.RootDisk > 0
	hasMemory := m.Shape.Memory > 0 && sizes[driver.MemoryFile] == m.Shape.Memory
	if sizes[driver.StateFile] <= 0 || m.Shape.VCPUs <= 0 || !hasMemory || writable > 1 || needsDisk != (writable == 1) {
		return errors.New("it is damaged: its parts do not make a VM")
	}
	return nil
}

// RunsUnder returns an error if this node and driver cannot restore the workload.
func (m *Manifest) RunsUnder(driver driver.Info) error {
	describe := func(name string, emulated bool) string {
		if emulated {
			return name + " with emulation"
		}
		return name
	}
	here := thisCPU()
	missing := slices.DeleteFunc(slices.Clone(m.CPU.Features), func(feature string) bool { return slices.Contains(here.Features, feature) })
	switch {
	case m.Protocol != wire.Version:
		return fmt.Errorf("its agent speaks version %d of the protocol, and this release speaks %d", m.Protocol, wire.Version)
	case m.VMM != driver.Name || m.Emulated != driver.Emulated:
		return fmt.Errorf("it was saved under %s, and this node runs %s", describe(m.VMM, m.Emulated), describe(driver.Name, driver.Emulated))
	case m.CPU.Model != here.Model:
		return fmt.Errorf("it was saved on another CPU (%s) than this node's (%s)", m.CPU.Model, here.Model)
	case len(missing) > 0:
		return fmt.Errorf("it was saved on a CPU with features that this node's lacks: %s", strings.Join(missing, " "))
	}
	return nil
}
