//go:build e2e

package main

import (
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
)

// flood makes attempts, many at a time, and returns how many succeeded.
func flood(count string, attempt func(i int) bool) (string, error) {
	total, err := strconv.Atoi(count)
	var next, succeeded atomic.Int64
	var group sync.WaitGroup
	for range 32 {
		group.Go(func() {
			for i := int(next.Add(1)); i <= total; i = int(next.Add(1)) {
				if attempt(i) {
					succeeded.Add(1)
				}
			}
		})
	}
	group.Wait()
	return fmt.Sprint(succeeded.Load()), err
}

// lookups COUNT DOMAIN SERVER, each for another name
func floodLookups(args []string) (string, error) {
	return flood(args[0], func(i int) bool {
		_, err := lookup([]string{fmt.Sprintf("%060d.%s", i, args[1]), "A", "udp", args[2]})
		return err == nil
	})
}

// connections COUNT ADDRESS, which stay open until the probe exits
func floodConnections(args []string) (string, error) {
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 14, Max: 1 << 14}); err != nil {
		return "", err
	}
	var open sync.Map
	return flood(args[0], func(i int) bool {
		conn, err := net.DialTimeout("tcp", args[1], 10*second)
		open.Store(i, conn)
		return err == nil
	})
}
