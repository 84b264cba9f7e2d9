// Package lean reduces the memory and start-up cost of the Go runtime, for programs that run once per sandbox.
package lean

import (
	"os"
	"runtime"
	"strconv"
)

// Env returns the environment for a program that uses at most cpus CPUs. The Go runtime reads it before main starts.
//
// Transparent huge pages are disabled because they round a heap of a few KiB up to several MiB. Mappings are left unnamed
// because each name costs a system call.
func Env(cpus int) []string {
	return []string{"GOMAXPROCS=" + strconv.Itoa(min(cpus, runtime.NumCPU())), "GODEBUG=disablethp=1,decoratemappings=0"}
}

// Forget unsets the variables of Env, so that child processes do not inherit them.
func Forget() {
	_, _ = os.Unsetenv("GOMAXPROCS"), os.Unsetenv("GODEBUG") // They fail only for a bad name.
}
