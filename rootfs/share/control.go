package share

import (
	"encoding/json"
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// ControlFD is the file server's end of its control socket.
const ControlFD = 3

// Message is what the shim tells the file server. Each comes with one descriptor, and is not answered: the server
// exits if it cannot comply.
type Message struct {
	// Share is set if the descriptor is a mount to serve. Otherwise it is a connection to the guest.
	Share *Export `json:"share,omitempty"`
}

// Export is how the file server presents a mount.
type Export struct {
	// Name is the entry in the guest's wire.SharesDir.
	Name string `json:"name"`
	// Root marks a container's root, which may hold setuid files and file capabilities.
	Root bool `json:"root,omitempty"`
}

func send(socket int, m Message, fd int) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	for {
		if err := unix.Sendmsg(socket, body, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL); err != unix.EINTR {
			return err
		}
	}
}

// Receive waits for a message and its descriptor. It returns io.EOF once the shim has gone.
func Receive(socket int) (m Message, fd int, err error) {
	body, oob := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	var n, oobn int
	for err = unix.EINTR; err == unix.EINTR; {
		n, oobn, _, _, err = unix.Recvmsg(socket, body, oob, unix.MSG_CMSG_CLOEXEC)
	}
	if err != nil {
		return m, -1, err
	}
	if n == 0 {
		return m, -1, io.EOF
	}
	rights, err := unix.ParseSocketControlMessage(oob[:oobn])
	if err != nil || len(rights) != 1 {
		return m, -1, errors.Join(errors.New("a control message came without a descriptor"), err)
	}
	fds, err := unix.ParseUnixRights(&rights[0])
	if err != nil {
		return m, -1, err
	}
	return m, fds[0], json.Unmarshal(body[:n], &m)
}
