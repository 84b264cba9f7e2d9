package enforcer

import (
	"encoding/binary"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
)

// poke ends a TCP connection that has been cut, even if the guest is only waiting on it. A reset needs the sequence
// numbers, which the warden has never seen. But the guest answers a stray SYN with an acknowledgement, and the rules
// answer that with a reset. It runs on a thread in the namespace.
func poke(f flow) error {
	tap, err := net.InterfaceByName(nft.TapName)
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	// Closing a packet socket waits for an RCU grace period.
	defer func() { go unix.Close(fd) }() //nolint:errcheck // Nothing is buffered.
	packet, etherType := straySYN(f)
	to := &unix.SockaddrLinklayer{Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, etherType)), Ifindex: tap.Index}
	to.Halen = uint8(copy(to.Addr[:], tap.HardwareAddr))
	return unix.Sendto(fd, packet, 0, to)
}

// straySYN is a segment from the server to the guest.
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
