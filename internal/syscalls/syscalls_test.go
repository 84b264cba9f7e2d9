package syscalls

import (
	"fmt"
	"os"
	"os/exec"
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
