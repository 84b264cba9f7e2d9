package qemu

import (
	"fmt"
	"time"
)

const consoleArgs = "console=ttyS0 reboot=t pci=off"

func readTSC() uint64

// emulatedClockArgs passes the host's TSC frequency to the guest, whose calibration hangs under emulation.
func emulatedClockArgs() string {
	ticks0, time0 := sampleTSC()
	time.Sleep(20 * time.Millisecond)
	ticks1, time1 := sampleTSC()
	kHz := float64(ticks1-ticks0) / time1.Sub(time0).Seconds() / 1000
	return fmt.Sprintf(" tsc_early_khz=%.0f tsc=reliable no_timer_check", kHz)
}

// sampleTSC reads the TSC and the time together. It keeps the tightest of several tries, since any try may be preempted.
func sampleTSC() (ticks uint64, at time.Time) {
	closest := ^uint64(0)
	for range 16 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < closest {
			closest, ticks, at = after-before, before+(after-before)/2, now
		}
	}
	return ticks, at
}
