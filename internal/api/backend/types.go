package backend

import (
	"io"
	"time"
)

const (
	// AnyOwner lists every owner's sandboxes. No owner has this name.
	AnyOwner = "*"
	// DataDir contains a sandbox's files, and is the working directory of its code and commands.
	DataDir = "/mnt/data"
	// MaxFiles bounds a listing.
	MaxFiles = 10000
	// MaxName bounds a sandbox's name, in characters, so that it fits in a container's label.
	MaxName = 256
)

// Spec describes a sandbox to create. The caller has checked that the owner may use its image, template and policy.
type Spec struct {
	// Owner is a token's name. It is also labels.token in the usage records.
	Owner string
	Name  string
	// Image must be on the node already. It may be empty with a Template, which must have been saved from a sandbox of the API.
	Image, Template string
	// Memory and Disk are in bytes. Zero means the default of the runtime or the template. A clone cannot have more memory than
	// its template's VM.
	Memory, Disk int64
	// ExpiresAfter counts from the last activity. For all three durations, zero means never.
	ExpiresAfter, IdleSuspend, MaxLifetime time.Duration
	Network                                Network
}

// Network is what a sandbox may reach: the intersection of Widest, Policy and AllowedDomains, less other sandboxes and the node.
type Network struct {
	// Disabled blocks all traffic, and cannot be combined with domains or secrets.
	Disabled bool
	// Widest names the operator's widest policy, "public" by default. Every sandbox gets that policy's credentials.
	Widest string
	// Policy optionally names another of the operator's policies, which narrows Widest and adds its credentials.
	Policy string
	// AllowedDomains, if not empty, limits traffic to these names or wildcards ("*.example"), on ports 80 and 443.
	AllowedDomains []string
	Secrets        []Secret
}

// Secret is a value that replaces a placeholder in HTTPS requests to Domain. The sandbox must be allowed to reach Domain.
type Secret struct {
	Domain string
	// Name is the environment variable that holds the placeholder. It may be repeated for another domain, with the same Value.
	Name string
	// Value is empty in anything that a Service returns.
	Value string
}

// Status is a sandbox's state.
type Status string

// A Stopped sandbox has lost its running VM, and keeps only its disk. An Expired sandbox is past ExpiresAfter or MaxLifetime.
const (
	Running   Status = "running"
	Suspended Status = "suspended"
	Stopped   Status = "stopped"
	Expired   Status = "expired"
)

// Sandbox is what can be known about a sandbox without waking it.
type Sandbox struct {
	// ID is "cntr_" and 32 hex digits, and is the container's ID in containerd and in the usage records.
	ID string
	// Spec is what Create was given, without the secrets' values. Image is filled in for a template.
	Spec
	Status              Status
	Created, LastActive time.Time
	// Restarted is when the sandbox last rebooted from its disk, or zero.
	Restarted time.Time
	// Alarm is the wake that Suspend has scheduled, or zero. It is lost if the shim dies, so call Resume once the time has
	// passed.
	Alarm time.Time
	// Parent is the ID of the sandbox from which this one was forked.
	Parent string
}

// Source says who made a file, in OpenAI's words.
type Source string

// A file from WriteFile is FromUser until a process in the sandbox changes it.
const (
	FromUser Source = "user"
	FromCode Source = "assistant"
)

// File is a regular file below DataDir.
type File struct {
	// ID is FileID(Path).
	ID string
	// Path is absolute.
	Path     string
	Size     int64
	Modified time.Time
	Source   Source
}

// Code is Python, as in a notebook's cell.
type Code struct {
	Source string
	// Timeout counts from when the code starts, and interrupts it. Zero means no timeout.
	Timeout time.Duration
}

// Outcome is the state of a run of code or of a command.
type Outcome string

// Code ends as Completed, Failed, Interrupted or TimedOut. A command is InProgress, Completed (with any exit code),
// TimedOut or Killed.
const (
	InProgress  Outcome = "running"
	Completed   Outcome = "completed"
	Failed      Outcome = "failed"
	Interrupted Outcome = "interrupted"
	TimedOut    Outcome = "timed_out"
	Killed      Outcome = "killed"
)

// CodeResult is the result of a run of code.
type CodeResult struct {
	Outcome        Outcome
	Stdout, Stderr string
	// Value is the last expression, as text.
	Value string
	// Error is nil if the run is Completed. Its name is "KernelDied" if the kernel has died.
	Error *CodeError
	// Images are PNGs.
	Images [][]byte
	// Files lists the files that the run created or changed.
	Files []File
	// Truncated says that some text, images or files were left out.
	Truncated bool
	// Restarted says that the kernel died, in this run or since the last, and so the earlier variables are gone.
	Restarted bool
}

// CodeError is a Python exception, without terminal colours.
type CodeError struct {
	Name, Value string
	Traceback   []string
}

// Command is a program to run. For a shell's command, give {"/bin/sh", "-c", text}.
type Command struct {
	Argv []string
	// Dir is the working directory: absolute, or relative to DataDir.
	Dir string
	// Env adds to the image's environment.
	Env   map[string]string
	Stdin []byte
	// Timeout kills the command and every process that it started. Zero means no timeout.
	Timeout time.Duration
}

// Chunk is a piece of a command's output. It may end in the middle of a character. Data is valid only during the call.
type Chunk struct {
	Stderr bool
	Data   []byte
}

// CommandResult is a command's state.
type CommandResult struct {
	// ID is "cmd_" and 24 hex digits.
	ID      string
	Outcome Outcome
	// ExitCode is 128 plus the signal's number if a signal ended the command. It is meaningless while the command is InProgress.
	ExitCode int
	// Stdout and Stderr contain the end of each stream, up to the output limit. They need not be UTF-8.
	Stdout, Stderr []byte
	Truncated      bool
}

// TerminalSpec is a program for a terminal.
type TerminalSpec struct {
	// Argv defaults to bash, or to sh if the image has no bash.
	Argv []string
	Dir  string
	// Rows and Columns are 24 and 80 if zero.
	Rows, Columns uint16
}

// Terminal is an open terminal. Read returns its output until io.EOF, Write sends it input, and Close hangs it up.
type Terminal interface {
	io.ReadWriteCloser
	Resize(rows, columns uint16) error
	// ExitCode is valid once Read has returned io.EOF.
	ExitCode() int
}
