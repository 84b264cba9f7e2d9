package toolbox

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"time"
)

// Version is the protocol's version. A template keeps the toolbox that it was saved with, so the host may be newer.
const Version = 1

// Op is the operation of a Request.
type Op string

// Each operation has one Reply. The comments describe any other data.
const (
	// OpReady waits until the toolbox can be executed from First.
	OpReady Op = "ready"
	// OpForked sends SIGHUP to the execs in a restored VM, whose clients are gone.
	OpForked Op = "forked"

	// OpWrite takes Data frames, and ends at an empty frame.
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
	// opSupervise is the request that OpStart sends to the supervisor of a background command.
	opSupervise Op = "supervise"

	// OpDial follows its reply with the connection's bytes in both directions, unframed.
	OpDial Op = "dial"
)

// Request is the first frame on the toolbox's standard input.
type Request struct {
	Version int
	Op      Op
	// User is the image's user. The toolbox starts as root and switches to it, because only the guest can resolve the name.
	User string
	// DataDir holds the user's files, and StateDir the toolbox's files.
	DataDir, StateDir string
	// MaxOutput bounds each text in the reply, and MaxFiles its files.
	MaxOutput, MaxFiles int
	// Timeout is zero for none. Grace is how long code has to stop once it is told to.
	Timeout, Grace time.Duration

	// Path is relative to DataDir. It is bytes, because a name need not be UTF-8.
	Path []byte `json:",omitempty"`

	Code string `json:",omitempty"`
	// Origin identifies a sandbox together with its forks. When it changes, the Python kernel reseeds its random generators.
	Origin string `json:",omitempty"`

	ID     string            `json:",omitempty"`
	Argv   []string          `json:",omitempty"`
	Dir    string            `json:",omitempty"`
	Env    map[string]string `json:",omitempty"`
	Stdin  []byte            `json:",omitempty"`
	Stream bool              `json:",omitempty"`

	Port int `json:",omitempty"`
}

// Reply contains either a Failure or the fields that apply to its operation.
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

// The outcomes. bridge.py repeats the values that apply to code.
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

// File describes a regular file.
type File struct {
	Path     []byte
	Size     int64
	Modified time.Time
	// Uploaded means that the file has not changed since OpWrite.
	Uploaded bool
}

// Exception describes a Python exception.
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

// WriteFrame sends a frame in a single write.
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
	// The buffer grows as data arrives, so a false length allocates nothing.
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

// maxMessage bounds the frames that the toolbox reads, from the host or from another toolbox process.
const maxMessage = 1 << 30

func readMessage(r io.Reader, message any) error {
	_, content, err := ReadFrame(r, maxMessage)
	if err != nil {
		return err
	}
	return json.Unmarshal(content, message)
}
