package sandbox

import "time"

// EventKind says what has happened to a container.
type EventKind string

// The events. A container's come in this order, and those of its execs come before the exit of its init process.
const (
	ContainerCreated      EventKind = "created"
	ExecAdded             EventKind = "exec-added"
	ProcessStarted        EventKind = "started"
	ContainerPaused       EventKind = "paused"
	ContainerResumed      EventKind = "resumed"
	ContainerCheckpointed EventKind = "checkpointed"
	OutOfMemory           EventKind = "oom"
	ProcessExited         EventKind = "exited"
	ContainerDeleted      EventKind = "deleted"
)

// Event is a change that a container's client is told of.
type Event struct {
	Kind EventKind
	// PID is the container's, and Exec names the process unless that is the init process.
	PID  int
	Exec string
	// Exit is set for ProcessExited and ContainerDeleted.
	Exit Exit
	// Checkpoint is the directory of a checkpoint.
	Checkpoint string
}

// Exit is how a process ended.
type Exit struct {
	Status uint32    `json:"status"`
	At     time.Time `json:"at"`
}

func (c *Container) notify(e Event) {
	if c.config.Notify != nil {
		e.PID = c.PID()
		c.config.Notify(e)
	}
}
