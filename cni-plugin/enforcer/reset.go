package enforcer

import (
	"encoding/binary"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
)

// provokeReset ends a cut TCP connection even if the guest is only waiting on it. A reset needs sequence numbers that the
// enforcer never saw, so it sends a stray SYN: the guest answers with an ACK, and the rules answer the ACK with a reset. It must
// run on a thread in the sandbox's namespace.
func provokeReset(f flow) error {
	tap, err := net.InterfaceByName(nft.TapName)
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Closing a packet socket waits for an RCU grace period, so it happens in the background.
	defer func() { go unix.Close(fd) }() //nolint:errcheck // Nothing is buffered.
	packet, etherType := straySYN(f)
	to := &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, etherType)), Ifindex: tap.Index}
	to.Halen = uint8(copy(to.Addr[:], tap.HardwareAddr))
	return unix.Sendto(fd, packet, 0, to)
}

// straySYN builds a SYN segment from the flow's server to the guest.
func straySYN(f flow) (packet []byte, etherType uint16) {
	const headerLength, syn, hops = 20, 0x02, 64
	big, addresses := binary.BigEndian, slices.Concat(f.to.Addr().AsSlice(), f.from.Addr().AsSlice())
	segment := make([]byte, headerLength)
	big.PutUint16(segment, f.to.Port())
	big.PutUint16(segment[2:], f.from.Port())
	segment[12], segment[13] = headerLength/4<<4, syn
	big.PutUint16(segment[16:], checksum(slices.Concat(addresses, []byte{0, unix.IPPROTO_TCP, 0, headerLength}, segment)))
	if f.to.Addr().Is6() {
		return slices.Concat([]byte{0x60, 0, 0, 0, 0, headerLength, unix.IPPROTO_TCP, hops}, addresses, segment), unix.ETH_P_IPV6
	}
	header := slices.Concat([]byte{0x45, 0, 0, 2 * headerLength, 0, 0, 0, 0, hops, unix.IPPROTO_TCP, 0, 0}, addresses)
	big.PutUint16(header[10:], checksum(header))
	return append(header, segment...), unix.ETH_P_IP
}

func checksum(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}
