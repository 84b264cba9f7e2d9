package layer

import (
	"bytes"
	"io"
	"os"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/agentvm/agentvm/internal/wire/treesync"
	"github.com/agentvm/agentvm/rootfs/share"
)

// withUnnamedFilesOnlyIn runs do on a thread for which O_TMPFILE fails in every directory but one, as it does in an overlay
// before Linux 6.10. The thread ends with its goroutine.
func withUnnamedFilesOnlyIn(dir int, do func() error) error {
	const load, jump, finish = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_K, unix.BPF_RET | unix.BPF_K
	const number, firstArgument, thirdArgument = 0, 16, 32
	filter := []unix.SockFilter{
		{Code: load, K: number}, {Code: jump | unix.BPF_JEQ, K: unix.SYS_OPENAT, Jf: 5},
		{Code: load, K: thirdArgument}, {Code: jump | unix.BPF_JSET, K: unix.O_TMPFILE &^ unix.O_DIRECTORY, Jf: 3},
		{Code: load, K: firstArgument}, {Code: jump | unix.BPF_JEQ, K: uint32(dir), Jt: 1},
		{Code: finish, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EOPNOTSUPP)},
		{Code: finish, K: unix.SECCOMP_RET_ALLOW},
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0,
			uintptr(unsafe.Pointer(program))); errno != 0 {
			result <- errno
			return
		}
		result <- do()
	}()
	return <-result
}

func TestOverlayWithoutUnnamedFilesGetsWholeFiles(t *testing.T) {
	r := newRig(t)
	r.add(share.Layer{Name: "root"})
	_, err := os.Stat(r.dir + "/root/dir/new") // The overlay now remembers that the name is missing.
	r.equal("whether the file is missing", os.IsNotExist(err), true)

	// A patch of this size is written into a copy, which is in the upper directory while the original is in the overlay.
	const chunk, chunks = 128 << 10, 34
	patch := message{Op: treesync.File, Flags: treesync.Patch, Path: "large", Attr: attr(unix.S_IFREG | 0o600)}
	patch.Attr.Size = 5 + chunk*chunks
	messages := []message{file("dir/new", "new"), file("dir/file", "replaced"), file("large", "start"), patch}
	for i := range int64(chunks) {
		messages = append(messages, message{Op: treesync.Data, Offset: 5 + i*chunk, Data: bytes.Repeat([]byte("x"), chunk)})
	}
	stream := turnOf("root", append(messages, message{Op: treesync.End})...)
	r.equal("the end of the stream", withUnnamedFilesOnlyIn(r.layers["root"].receiver.Upper, func() error {
		if _, err := unix.Open(r.dir+"/root", unix.O_TMPFILE|unix.O_WRONLY, 0); err != unix.EOPNOTSUPP {
			t.Errorf("an unnamed file in the overlay: %v", err)
		}
		return r.Serve(bytes.NewReader(stream))
	}), io.EOF)

	r.equal("the failure", r.Status().Failure, "")
	r.equal("what is sent back", r.pulled("root"), "[]")
	for path, want := range map[string]string{"dir/new": "new", "dir/file": "replaced",
		"large": "start" + strings.Repeat("x", chunk*chunks)} {
		got, err := os.ReadFile(r.dir + "/root/" + path)
		r.check(err)
		r.equal("whether "+path+" is right", string(got) == want, true)
	}
	r.equal("whether a temporary name is left", strings.Contains(r.describe("upper"), treesync.TempPrefix), false)
	r.checkContained()
}
