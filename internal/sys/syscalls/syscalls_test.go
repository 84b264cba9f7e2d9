package syscalls

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
)

const childEnv = "AGENTVM_TEST_CHILD"

// While a slow call lasts, the scheduler gives its processor to a busy goroutine, and resumes the caller on another
// thread. strace makes the call before the filter's slow.
func TestFilterLoadsWhenItsCallerIsDescheduled(t *testing.T) {
	if os.Getenv(childEnv) != "" {
		_ = syscall.Setuid(65534) // Any other user has no privilege either.
		go func() {
			for n := new(atomic.Int64); ; {
				n.Add(1)
			}
		}()
		fmt.Print(Allow(nil), ", ", syscall.Chdir("/"))
		os.Exit(0)
	}
	if _, err := exec.LookPath("strace"); err != nil {
		t.Skip("this needs strace, which `make setup` installs")
	}
	cmd := exec.Command("strace", "-f", "-o", os.DevNull, "-e", "trace=prctl", "-e", "inject=prctl:delay_exit=40000", os.Args[0], "-test.run", t.Name())
	cmd.Env = append(os.Environ(), childEnv+"=1", "GOMAXPROCS=1", "GODEBUG=decoratemappings=0")
	if output, err := cmd.CombinedOutput(); string(output) != "<nil>, operation not permitted" {
		t.Errorf("loading the filter and a call outside it gave %q: %v", output, err)
	}
}

func TestFilterAllowsOnlyItsCallsFamiliesAndThreads(t *testing.T) {
	if os.Getenv(childEnv) != "" {
		fmt.Println(Allow([]uint32{syscall.SYS_CHDIR}, syscall.AF_INET6, syscall.AF_UNIX))
		_, unixErr := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
		_, inetErr := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
		child, _, forkErr := syscall.RawSyscall(syscall.SYS_CLONE, uintptr(syscall.SIGCHLD), 0, 0)
		if child == 0 {
			syscall.Exit(0)
		}
		var threads sync.WaitGroup
		for range 20 {
			threads.Go(runtime.LockOSThread) // Each takes its thread with it.
		}
		threads.Wait()
		fmt.Println(syscall.Chdir("/"), syscall.Fchdir(-1), unixErr, inetErr, forkErr)
		os.Exit(0)
	}
	cmd := exec.Command(os.Args[0], "-test.run", t.Name())
	cmd.Env = append(os.Environ(), childEnv+"=1")
	want := fmt.Sprintln(nil) + fmt.Sprintln(nil, syscall.EPERM, nil, syscall.EPERM, syscall.EPERM)
	if output, err := cmd.CombinedOutput(); string(output) != want {
		t.Errorf("got %q (%v), want %q", output, err, want)
	}
}
