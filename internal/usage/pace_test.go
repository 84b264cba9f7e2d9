package usage

import (
	"testing"
	"time"
)

func TestOnlyAnIdleSandboxIsSampledRarely(t *testing.T) {
	for name, work := range map[string]Amounts{"CPU": {UsedCPUSeconds: 0.2}, "network": {Received: 1}, "disk": {DiskWritten: 1}} {
		var p pace
		var total Amounts
		now := time.Now()
		sample := func(used Amounts) time.Duration {
			total.Add(used)
			pause := p.next(total, now)
			now = now.Add(pause)
			return pause
		}
		for i := range 2 * samplesUntilIdle {
			if pause := sample(Amounts{UsedCPUSeconds: 0.001}); (pause == idleTick) != (i+1 >= samplesUntilIdle) {
				t.Errorf("idle sample %d is followed by %s", i+1, pause)
			}
		}
		if pause := sample(work); pause != tick {
			t.Errorf("use of the %s is followed by %s", name, pause)
		}
	}
}
