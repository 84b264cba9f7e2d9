package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/agentvm/agentvm/internal/vm/driver"
	"github.com/agentvm/agentvm/internal/wire"
)

// slotSize is the size that the guest sees for every disk, because QEMU does not announce a new size when a disk is swapped. No
// disk is larger, and QEMU fails I/O beyond the end of the real file.
const slotSize = 4 << 40

func blankNode(slot int) string { return "blank-" + wire.SlotName(slot) }

func slotArgs(shape driver.Shape) (args []string) {
	for _, slot := range shape.SlotNumbers() {
		readOnly := "on"
		if wire.IsWritableSlot(slot) {
			readOnly = "off"
		}
		name := wire.SlotName(slot)
		args = append(args,
			"-blockdev", fmt.Sprintf("null-co,node-name=%s,size=%d,read-zeroes=on,read-only=%s", blankNode(slot), int64(slotSize), readOnly),
			// By default, a host that is out of space would stop the VM.
			"-device", fmt.Sprintf("virtio-blk-device,id=%s,serial=%[1]s,drive=%s,werror=report,rerror=report,num-queues=1", name, blankNode(slot)))
	}
	return args
}

func diskNode(number int) string { return fmt.Sprint("disk-", number) }

func (v *vm) Attach(ctx context.Context, slot int, d driver.Disk) error {
	node, number := blankNode(slot), 0
	if d != "" {
		v.lastDisk++
		node, number = diskNode(v.lastDisk), v.lastDisk
		if err := v.openDisk(ctx, number, d, wire.IsWritableSlot(slot)); err != nil {
			return err
		}
	}
	device := "/machine/peripheral/" + wire.SlotName(slot)
	if err := v.monitor.run(ctx, "qom-set", object{"path": device, "property": "drive", "value": node}, nil); err != nil {
		return err
	}
	previous := v.attached[slot]
	v.attached[slot] = number
	if previous != 0 {
		return errors.Join(
			v.monitor.run(ctx, "blockdev-del", object{"node-name": diskNode(previous)}, nil),
			v.monitor.run(ctx, "remove-fd", object{"fdset-id": previous}, nil))
	}
	if v.config.Rate == (driver.Rate{}) {
		return nil
	}
	return v.monitor.run(ctx, "block_set_io_throttle", object{
		"id": device, "bps": v.config.Rate.Bytes, "bps_rd": 0, "bps_wr": 0, "iops": v.config.Rate.Operations, "iops_rd": 0, "iops_wr": 0,
	}, nil)
}

func (v *vm) openDisk(ctx context.Context, number int, d driver.Disk, writable bool) error {
	mode := os.O_RDONLY
	if writable {
		mode = os.O_RDWR
	}
	f, err := os.OpenFile(string(d), mode, 0)
	if err != nil {
		return err
	}
	if err := errors.Join(v.monitor.run(ctx, "add-fd", object{"fdset-id": number}, f), f.Close()); err != nil {
		return err
	}
	return v.monitor.run(ctx, "blockdev-add", object{
		"driver": "file", "node-name": diskNode(number), "filename": fmt.Sprint("/dev/fdset/", number), "locking": "off",
		"read-only": !writable, "discard": "unmap", "drop-cache": false,
	}, nil)
}
