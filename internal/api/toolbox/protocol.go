package toolbox

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"time"
)

// Version is the protocol's. A template keeps the steward that it was saved with, so the host may be newer.
const Version = 1

// Op is what one exec does.
type Op string

// Each has one Reply. What comes before or after it is noted.
const (
	// OpReady waits until the first process is ready to be run from.
	OpReady Op = "ready"
	// OpForked hangs up the execs that a fork, or a VM under a new shim, has inherited, and nobody listens to.
	OpForked Op = "forked"

	// OpWrite takes Data frames, and then an empty one.
	OpWrite Op = "write"
	// OpRead follows its reply with the file's bytes, unframed.
	OpRead   Op = "read"
	OpStat   Op = "stat"
	OpList   Op = "list"
	OpDelete Op = "delete"

	OpCode      Op = "code"
	OpInterrupt Op = "interrupt"

	// OpRun sends Data and Stderr frames before its reply, if it is asked to stream.
	OpRun   Op = "run"
	OpStart Op = "start"
	OpGet   Op = "get"
	OpKill  Op = "kill"
	// opSupervise is what OpStart asks of the process that it leaves behind.
	opSupervise Op = "supervise"

	// OpDial follows its reply with the connection's bytes in both directions, unframed.
	OpDial Op = "dial"
)

// Request is the first frame on the steward's standard input.
type Request struct {
	Version int
	Op      Op
	// User is the image's. The steward starts as root, because only the guest can look that up.
	User string
	// DataDir has the user's files, and StateDir the steward's.
	DataDir, StateDir string
	// MaxOutput bounds each text in the reply, and MaxFiles its files.
	MaxOutput, MaxFiles int
	// Timeout is zero for none. Grace is how long code has to stop once it is told to.
	Timeout, Grace time.Duration

	// Path is relative to DataDir. It is bytes, because a name need not be UTF-8.
	Path []byte `json:",omitempty"`

	Code string `json:",omitempty"`
	// Origin is the same only for a sandbox and its forks. A kernel that finds a new one seeds its generators anew.
	Origin string `json:",omitempty"`

	ID     string            `json:",omitempty"`
	Argv   []string          `json:",omitempty"`
	Dir    string            `json:",omitempty"`
	Env    map[string]string `json:",omitempty"`
	Stdin  []byte            `json:",omitempty"`
	Stream bool              `json:",omitempty"`

	Port int `json:",omitempty"`
}

// Reply is a failure, or else has the fields that its operation calls for.
type Reply struct {
	Failure *Failure `json:",omitempty"`

	Files     []File `json:",omitempty"`
	Truncated bool   `json:",omitempty"`

	Outcome        string `json:",omitempty"`
	ExitCode       int    `json:",omitempty"`
	Stdout, Stderr []byte `json:",omitempty"`

	Value     string     `json:",omitempty"`
	Exception *Exception `json:",omitempty"`
	Images    [][]byte   `json:",omitempty"`
	Restarted bool       `json:",omitempty"`
}

// The outcomes. bridge.py has its own copy of those of code.
const (
	Running     = "running"
	Completed   = "completed"
	Failed      = "failed"
	Interrupted = "interrupted"
	TimedOut    = "timed_out"
	Killed      = "killed"
)

// The bounds on the images of one run of code.
const (
	MaxImages     = 32
	MaxImageBytes = 8 << 20 // In base64 and with the text, that fits a message of an MCP client.
)

// File is a regular one.
type File struct {
	Path     []byte
	Size     int64
	Modified time.Time
	// Uploaded says that it is as OpWrite left it.
	Uploaded bool
}

// Exception is Python's.
type Exception struct {
	Name, Value string
	Traceback   []string
}

// Failure is why an operation was not done.
type Failure struct {
	// Kind is empty if the sandbox is to blame.
	Kind    string
	Message string
}

// The kinds of failure.
const (
	NotFound    = "not_found"
	Invalid     = "invalid"
	Quota       = "quota"
	NoKernel    = "no_kernel"
	Unreachable = "unreachable"
)

func (f *Failure) Error() string { return f.Message }

func fail(kind, format string, args ...any) error {
	return &Failure{kind, fmt.Sprintf(format, args...)}
}

// The kinds of frame. A frame is its kind, the length of its content in four bytes, and the content.
const (
	// Message is a Request or a Reply, in JSON.
	Message = 'M'
	Data    = 'D'
	Stderr  = 'E'
)

// WriteFrame makes one call to w.
func WriteFrame(w io.Writer, kind byte, content []byte) error {
	frame := binary.BigEndian.AppendUint32(append(make([]byte, 0, 5+len(content)), kind), uint32(len(content)))
	_, err := w.Write(append(frame, content...))
	return err
}

// ReadFrame reads no further than the frame's end, and refuses content over the limit.
func ReadFrame(r io.Reader, limit int) (kind byte, content []byte, err error) {
	var header [5]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, nil, err
	}
	kind, size := header[0], int64(binary.BigEndian.Uint32(header[1:]))
	if kind != Message && kind != Data && kind != Stderr || size > int64(limit) {
		return 0, nil, fmt.Errorf("a frame starts with %q", header)
	}
	// Memory is taken as the content comes, and not on the header's word.
	if content, err = io.ReadAll(io.LimitReader(r, size)); err == nil && int64(len(content)) < size {
		err = io.ErrUnexpectedEOF
	}
	return kind, content, err
}

// WriteMessage sends a Request or a Reply.
func WriteMessage(w io.Writer, message any) error {
	content, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return WriteFrame(w, Message, content)
}

// maxMessage is for what the steward reads, from the host or from another steward.
const maxMessage = 1 << 30

func readMessage(r io.Reader, message any) error {
	_, content, err := ReadFrame(r, maxMessage)
	if err != nil {
		return err
	}
	return json.Unmarshal(content, message)
}
