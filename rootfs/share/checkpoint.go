package share

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Save writes what a later server needs to go on with the same guest, in place of the file's contents. The guest is
// stopped, with no request unanswered. The server goes on working afterwards, also if Save fails.
func (s *Server) Save(to *os.File) error {
	if err := s.askWith(Message{Save: true}, to); err != nil {
		return fmt.Errorf("save the file server: %w", err)
	}
	return nil
}

// Load makes the server go on from a Save. It comes after the shares have been added and settled, and before Attach.
// If it fails, the server is good only for Close.
//
// Each saved share is matched with one of the same Target and Root. The guest goes on seeing that under the saved
// name, while Remove takes the new one. The notices that outdate the guest's cache come before the first reply.
func (s *Server) Load(from *os.File) error {
	if err := s.askWith(Message{Load: true}, from); err != nil {
		return fmt.Errorf("restore the file server: %w", err)
	}
	return nil
}

func (s *Server) askWith(m Message, file *os.File) error {
	defer runtime.KeepAlive(file)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ask(m, unix.UnixRights(int(file.Fd())))
}
