//go:build e2e

package main

import (
	"fmt"
	"path/filepath"
	"time"

	"github.com/agentvm/agentvm/internal/sys/sparse"
)

// timeSuspends varies the VM's size and the memory in use, one at a time.
func timeSuspends() error {
	for _, c := range []struct{ vm, held int }{{512, 0}, {4096, 0}, {512, 256}, {4096, 256}} {
		if err := timeSuspend(c.vm, c.held); err != nil {
			return err
		}
	}
	return nil
}

func timeSuspend(vmMiB, heldMiB int) error {
	defer remove("bench")
	if err := ours.detach("bench", "--memory-limit", fmt.Sprint(vmMiB<<20*3/4), "--mount", "type=tmpfs,src=tmpfs,dst=/held,options=size=1g", image); err != nil {
		return err
	}
	if _, err := inContainer("bench", fmt.Sprintf(`yes | head -c 1048576 >/held/one; for i in $(seq %d); do cat /held/one; done >/held/all`, heldMiB)); err != nil {
		return err
	}
	var down, up samples
	var size int64
	for range fewRounds() {
		began := time.Now()
		if _, err := output("agentvm", "suspend", "bench"); err != nil {
			return err
		}
		down = append(down, time.Since(began))
		files, _ := filepath.Glob("/var/lib/agentvm/jails/*/vm/suspended/*")
		size, began = sparse.Used(files...), time.Now()
		if _, err := output("agentvm", "resume", "bench"); err != nil {
			return err
		}
		up = append(up, time.Since(began))
	}
	const suspends topic = "Suspend"
	which := fmt.Sprintf("A VM of %d MiB that holds %d: ", vmMiB, heldMiB)
	suspends.time(which+"suspend", down)
	suspends.time(which+"resume", up)
	suspends.add(row{Name: which + "file", Unit: "MiB", Value: float64(size >> 20)})
	return nil
}
