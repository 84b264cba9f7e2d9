//go:build e2e

// Command fileprobe uses the files in its working directory as a test tells it to, in a container or on the host. It reads a
// command from each line of its input, and answers with one line: the result, "ok", or the name of the error.
//
// If it has arguments, each argument is a command. It then prints only the results, and fails at the first error.
package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// words are a command's arguments.
type words []string

func (w words) number(i int) int {
	n, err := strconv.ParseInt(w[i], 0, 64)
	if err != nil {
		panic(err)
	}
	return int(n)
}

// fd is the file that the first argument names.
func (w words) fd() int { return handles[w[0]] }

var (
	handles  = map[string]int{}
	mappings = map[string][]byte{}
)

func main() {
	if len(os.Args) > 1 {
		runArguments()
		return
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		command := strings.Fields(lines.Text())
		result, err := run(command[0], command[1:])
		if errno, ok := errors.AsType[unix.Errno](err); ok {
			result = unix.ErrnoName(errno)
		} else if err != nil {
			result = err.Error()
		}
		fmt.Println(cmp.Or(result, "ok"))
	}
}

func runArguments() {
	for _, argument := range os.Args[1:] {
		command := strings.Fields(argument)
		result, err := run(command[0], command[1:])
		if err != nil {
			fmt.Fprintf(os.Stderr, "%s: %v\n", argument, err)
			os.Exit(1)
		}
		if result != "" {
			fmt.Println(result)
		}
	}
}

var (
	flockKinds = map[string]int{"r": unix.LOCK_SH, "w": unix.LOCK_EX, "u": unix.LOCK_UN}
	lockKinds  = map[string]int16{"r": unix.F_RDLCK, "w": unix.F_WRLCK, "u": unix.F_UNLCK}
	lockCalls  = map[string]int{"lock": unix.F_SETLK, "wait-lock": unix.F_SETLKW, "file-lock": unix.F_OFD_SETLK, "test-lock": unix.F_GETLK}
	openModes  = map[string]int{"r": unix.O_RDONLY, "rw": unix.O_RDWR | unix.O_CREAT, "a": unix.O_WRONLY | unix.O_CREAT | unix.O_APPEND}
)

func run(verb string, w words) (result string, err error) {
	switch verb {
	case "open": // HANDLE NAME MODE
		handles[w[0]], err = unix.Open(w[1], openModes[w[2]], 0o666)
	case "close":
		err = unix.Close(w.fd())
	case "read":
		buf := make([]byte, 64<<10)
		n, err := unix.Pread(w.fd(), buf, 0)
		return strconv.Quote(string(buf[:max(n, 0)])), err
	case "write": // HANDLE OFFSET TEXT
		_, err = unix.Pwrite(w.fd(), []byte(w[2]), int64(w.number(1)))
	case "append": // HANDLE TEXT
		_, err = unix.Pwritev2(w.fd(), [][]byte{[]byte(w[1])}, -1, unix.RWF_APPEND)
		position, _ := unix.Seek(w.fd(), 0, unix.SEEK_CUR)
		result = fmt.Sprint(position)
	case "truncate":
		err = unix.Ftruncate(w.fd(), int64(w.number(1)))
	case "rename":
		err = unix.Rename(w[0], w[1])
	case "mkdir":
		err = unix.Mkdir(w[0], 0o777)
	case "flock": // HANDLE KIND
		err = unix.Flock(w.fd(), flockKinds[w[1]]|unix.LOCK_NB)
	case "wait-flock":
		err = unix.Flock(w.fd(), flockKinds[w[1]])
	case "lock", "wait-lock", "file-lock", "test-lock": // HANDLE KIND START LENGTH
		lock := unix.Flock_t{Type: lockKinds[w[1]], Start: int64(w.number(2)), Len: int64(w.number(3))}
		if err = unix.FcntlFlock(uintptr(w.fd()), lockCalls[verb], &lock); verb == "test-lock" && lock.Type != unix.F_UNLCK {
			result = fmt.Sprint(lock.Type == unix.F_WRLCK, " ", lock.Start, " ", lock.Len)
		}
	case "map", "map-to-read": // HANDLE SIZE
		protection := map[string]int{"map": unix.PROT_WRITE}[verb] | unix.PROT_READ
		mappings[w[0]], err = unix.Mmap(w.fd(), 0, w.number(1), protection, unix.MAP_SHARED)
	case "allow-writes":
		err = unix.Mprotect(mappings[w[0]], unix.PROT_READ|unix.PROT_WRITE)
	case "poke": // HANDLE OFFSET TEXT
		copy(mappings[w[0]][w.number(1):], w[2])
	case "peek": // HANDLE OFFSET SIZE
		result = strconv.Quote(string(mappings[w[0]][w.number(1):][:w.number(2)]))
	case "unmap":
		err = unix.Munmap(mappings[w[0]])
	default:
		return runCompound(verb, w)
	}
	return result, err
}
