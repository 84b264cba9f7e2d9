package enforcer

import "testing"

// A neighbour chooses the packets for a suspended guest. Only TCP that opens nothing may leave it asleep.
func FuzzClassify(f *testing.F) {
	const tcp, syn, ack = 6, 2, 16
	v4, v6 := make([]byte, 40), make([]byte, 60)
	v4[0], v4[9], v4[32], v4[33] = 0x45, tcp, 5<<4, ack
	v6[0], v6[6], v6[52], v6[53] = 0x60, tcp, 5<<4, syn
	for _, packet := range [][]byte{v4, v6, v4[:33], v6[:41]} {
		f.Add(packet, uint16(0))
	}
	f.Fuzz(func(t *testing.T, head []byte, more uint16) {
		if classify(head, len(head)+int(more)) == urgent {
			return
		}
		protocol, flags := head[9], head[33]
		if head[0]>>4 == 6 {
			protocol, flags = head[6], head[53]
		}
		if protocol != tcp || flags&syn != 0 {
			t.Errorf("%x does not wake the guest", head)
		}
	})
}
