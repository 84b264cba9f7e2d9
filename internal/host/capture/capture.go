// Package capture writes the packets on a sandbox's tap as pcapng.
//
// The tap is on the guest's side of the gateway, so a capture contains placeholders and never a real secret.
package capture

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/host/nft"
)

// snapLength holds the largest packet that offloading makes.
const snapLength = 128 << 10

// Tap is a socket that receives a copy of each packet.
type Tap struct{ socket *os.File }

// Open starts capturing on the tap in the calling thread's network namespace.
func Open() (*Tap, error) {
	link, err := net.InterfaceByName(nft.TapName)
	if err != nil {
		return nil, fmt.Errorf("find the VM's link: %w", err)
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	t := &Tap{os.NewFile(uintptr(fd), "capture")}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20) // Run reports what a smaller buffer loses.
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	if err := unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link.Index}); err != nil {
		return nil, errors.Join(fmt.Errorf("listen on the VM's link: %w", err), t.socket.Close())
	}
	return t, nil
}

// Stop makes Run return, once it has written what has arrived.
func (t *Tap) Stop() { _ = t.socket.SetReadDeadline(time.Unix(1, 0)) }

// Run writes each packet as one block in one write until Stop, and then closes the socket. It returns how many packets the kernel
// dropped.
func (t *Tap) Run(w io.Writer) (lost uint32, err error) {
	defer t.socket.Close() //nolint:errcheck // It is only read.
	raw, err := t.socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	packet, block := make([]byte, snapLength), []byte(nil)
	// copyOne reports whether to read again at once. It ignores read errors, because a link that is down may be about to come up.
	copyOne := func(fd uintptr) bool {
		size, _, readErr := unix.Recvfrom(int(fd), packet, unix.MSG_TRUNC)
		if readErr == nil {
			block = appendPacket(block[:0], time.Now(), packet[:min(size, snapLength)], size)
			_, err = w.Write(block)
		}
		return readErr != unix.EAGAIN
	}
	for err == nil && raw.Read(copyOne) == nil { //nolint:revive // The work is in copyOne.
	}
	_ = raw.Control(func(fd uintptr) {
		for end := time.Now().Add(time.Second); err == nil && time.Now().Before(end) && copyOne(fd); { //nolint:revive // As above.
		}
		if stats, err := unix.GetsockoptTpacketStats(int(fd), unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
			lost = stats.Drops
		}
	})
	return lost, err
}

var little = binary.LittleEndian

// Header starts a pcapng file or section: version 1.0, unknown length, one Ethernet interface.
func Header() []byte {
	section := little.AppendUint64(little.AppendUint32(little.AppendUint32(nil, 0x1a2b3c4d), 1), 1<<64-1)
	return appendBlock(appendBlock(nil, 0x0a0d0d0a, section, nil), 1, little.AppendUint32(little.AppendUint32(nil, 1), snapLength), nil)
}

func appendPacket(buf []byte, when time.Time, data []byte, size int) []byte {
	var fixed []byte
	micros := uint64(when.UnixMicro())
	for _, field := range []uint32{0, uint32(micros >> 32), uint32(micros), uint32(len(data)), uint32(size)} {
		fixed = little.AppendUint32(fixed, field)
	}
	const enhancedPacket = 6
	return appendBlock(buf, enhancedPacket, fixed, data)
}

func appendBlock(buf []byte, kind uint32, fixed, data []byte) []byte {
	padding := make([]byte, -len(data)&3)
	length := uint32(12 + len(fixed) + len(data) + len(padding))
	buf = little.AppendUint32(little.AppendUint32(buf, kind), length)
	return little.AppendUint32(append(append(append(buf, fixed...), data...), padding...), length)
}
