// Package lean sizes Go's runtime for the programs that run once per sandbox.
package lean

import (
	"os"
	"runtime"
	"strconv"
)

// Env is the environment for a program that may keep so many CPUs busy. The runtime reads it before any of our code runs.
//
// On a host whose transparent huge pages are always on, a heap of a few KiB would otherwise take several MiB. Naming
// each mapping costs a system call.
func Env(cpus int) []string {
	return []string{"GOMAXPROCS=" + strconv.Itoa(min(cpus, runtime.NumCPU())), "GODEBUG=disablethp=1,decoratemappings=0"}
}

// Forget keeps what Env has set from the programs that this one starts.
func Forget() {
	_, _ = os.Unsetenv("GOMAXPROCS"), os.Unsetenv("GODEBUG") // They fail only for a bad name.
}
