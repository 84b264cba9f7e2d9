package enforcer

import "testing"

func TestOnlyWhatWantsAnAnswerWakes(t *testing.T) {
	const tcp, udp, fin, syn, rst, ack = 6, 17, 1, 2, 4, 16
	for _, c := range []struct {
		protocol, flags byte
		payload         int
		want            packetKind
	}{
		{tcp, syn, 0, urgent}, {tcp, ack, 1, urgent}, {tcp, fin | ack, 9000, urgent}, {udp, 0, 0, urgent},
		{tcp, ack, 0, ignorable}, {tcp, fin | ack, 0, closing}, {tcp, rst, 0, closing},
	} {
		segment := make([]byte, 32) // with 12 bytes of options
		segment[12], segment[13] = 8<<4, c.flags
		v4, v6 := make([]byte, 20), make([]byte, 40)
		v4[0], v4[9], v6[0], v6[6] = 0x45, c.protocol, 0x60, c.protocol
		for _, header := range [][]byte{v4, v6} {
			packet := append(header, segment...)
			if got := classify(packet[:min(len(packet), 64)], len(packet)+c.payload); got != c.want {
				t.Errorf("%+v after a header of %d bytes is %d", c, len(header), got)
			}
		}
	}
}
