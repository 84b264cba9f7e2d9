package share

import (
	"encoding/json"
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// ControlFD is the file server's end of its control socket.
const ControlFD = 3

// maxMessage bounds a message in either direction.
const maxMessage = 128 << 10

// Channel is one of the streams between a file server and its guest.
type Channel int

const (
	// Files carries the FUSE requests for every share that is not an Image.
	Files Channel = iota
	// Images carries the FUSE requests for the shares that are an Image. They are a separate filesystem in the guest.
	Images
	// Layers carries the changes that the guest writes back to the host.
	Layers
)

// Message is a command from the shim to the file server. The server exits if any command but Save or Load fails. A message with
// no field but Channel set comes with the descriptor of a connection to the guest.
type Message struct {
	// Channel is what a connection, a Save or a Load is for.
	Channel Channel `json:"channel,omitempty"`
	// Share comes with the descriptor of a mount to serve.
	Share *Share `json:"share,omitempty"`
	// RealSource is the share's source with symbolic links resolved.
	RealSource string `json:"realSource,omitempty"`
	// Rules replaces the rules, and starts serving the shares that were sent before it.
	Rules *Rules `json:"rules,omitempty"`
	// Layer comes with the descriptors of its source, and of its upper directory and its record if it has those.
	Layer *Layer `json:"layer,omitempty"`
	// Status asks for the LayerStatus.
	Status bool `json:"status,omitempty"`
	// Refreshed answers a Report's Refresh.
	Refreshed bool `json:"refreshed,omitempty"`
	// Remove names a share or a layer to stop serving.
	Remove string `json:"remove,omitempty"`
	// Save comes with a file to write the server's state to, and Load with a file to read the state from.
	Save bool `json:"save,omitempty"`
	Load bool `json:"load,omitempty"`
}

// Report is a message from the file server to the shim. Without a Denial or a Refresh, it answers a Rules, Remove, Save, Load or Status.
type Report struct {
	Denial *Denial `json:"denial,omitempty"`
	// Refresh names a layer whose overlay may have cached names that are out of date.
	Refresh string `json:"refresh,omitempty"`
	// Failure says why a Save or a Load failed.
	Failure string      `json:"failure,omitempty"`
	Layers  LayerStatus `json:"layers,omitzero"`
}

// Export is how the file server presents a mount.
type Export struct {
	// Name is the share's entry in the guest's wire.SharesDir.
	Name string `json:"name"`
	// Root marks a container's root, which may hold setuid files and file capabilities.
	Root bool `json:"root,omitempty"`
}

// send sends a message, with the descriptors in rights. If the server has exited, it returns the reason.
func (s *Server) send(m Message, rights []byte) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	if len(body) > maxMessage {
		return unix.EMSGSIZE
	}
	for err = unix.EINTR; err == unix.EINTR; {
		err = unix.Sendmsg(int(s.control.Fd()), body, rights, nil, unix.MSG_NOSIGNAL)
	}
	if err == unix.EPIPE || err == unix.ECONNRESET {
		<-s.done
		return s.Err()
	}
	return err
}

// Receive waits for a message and its descriptors, if it has any. It returns io.EOF once the shim has exited.
func Receive(socket int) (m Message, fds []int, err error) {
	body, oob := []byte{0}, make([]byte, unix.CmsgSpace(3*4))
	var n, oobn int
	for err = unix.EINTR; err == unix.EINTR; {
		// Peek at the size first, so that no buffer is held while waiting.
		if n, _, _, _, err = unix.Recvmsg(socket, body, nil, unix.MSG_PEEK|unix.MSG_TRUNC); err == nil && n > 0 {
			body = make([]byte, min(n, maxMessage))
			n, oobn, _, _, err = unix.Recvmsg(socket, body, oob, unix.MSG_CMSG_CLOEXEC)
		}
	}
	if err != nil {
		return m, nil, err
	}
	if n == 0 {
		return m, nil, io.EOF
	}
	if err := json.Unmarshal(body[:n], &m); err != nil || m.Rules != nil || m.Remove != "" || m.Status || m.Refreshed {
		return m, nil, err // These come without a descriptor.
	}
	rights, err := unix.ParseSocketControlMessage(oob[:oobn])
	if err != nil || len(rights) != 1 {
		return m, nil, errors.Join(errors.New("a control message came without a descriptor"), err)
	}
	fds, err = unix.ParseUnixRights(&rights[0])
	return m, fds, err
}
