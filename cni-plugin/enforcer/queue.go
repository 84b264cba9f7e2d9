package enforcer

import (
	"context"
	"errors"
	"fmt"

	nfqueue "github.com/florianl/go-nfqueue/v2"
	"github.com/mdlayher/netlink"
)

// queue is a netfilter queue, in which packets wait in the kernel for a verdict.
type queue struct {
	*nfqueue.Nfqueue
	cancel context.CancelFunc
}

// openQueue binds a queue of the calling thread's namespace, and passes the headers of each packet to onPacket. It reads
// until the queue is closed, or onError returns nonzero.
func openQueue(number uint16, length uint32, onPacket func(*queue, nfqueue.Attribute), onError nfqueue.ErrorFunc) (*queue, error) {
	const headers = 64
	opened, err := nfqueue.Open(&nfqueue.Config{
		NfQueue: number, MaxPacketLen: headers, MaxQueueLen: length, Copymode: nfqueue.NfQnlCopyPacket, Flags: nfqueue.NfQaCfgFlagGSO,
	})
	if err != nil {
		return nil, fmt.Errorf("open the netfilter queue: %w", err)
	}
	// The kernel drops a packet that does not fit in the buffer, and the sender retransmits it.
	_, _ = opened.Con.SetReadBuffer(4<<20), opened.SetOption(netlink.NoENOBUFS, true)
	ctx, cancel := context.WithCancel(context.Background())
	q := &queue{opened, cancel}
	if err := q.RegisterWithErrorFunc(ctx, func(a nfqueue.Attribute) int {
		if a.PacketID != nil && a.Payload != nil {
			onPacket(q, a)
		}
		return 0
	}, onError); err != nil {
		return nil, errors.Join(fmt.Errorf("bind the netfilter queue (the host needs nfnetlink_queue): %w", err), q.Close())
	}
	return q, nil
}

func (q *queue) Close() error {
	q.cancel()
	return q.Nfqueue.Close()
}
