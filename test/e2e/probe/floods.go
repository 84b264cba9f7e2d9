//go:build e2e

package main

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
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
	if err := allowManyFiles(); err != nil {
		return "", err
	}
	var open sync.Map
	return flood(args[0], func(i int) bool {
		conn, err := net.DialTimeout("tcp", args[1], 10*second)
		open.Store(i, conn)
		return err == nil
	})
}

// switches COUNT. A kernel with jump labels rewrites its network code when the first socket asks for timestamps, and when the last one
// is closed. Meanwhile another thread runs that code.
func floodSwitches(args []string) (string, error) {
	total, err := strconv.Atoi(args[0])
	if err != nil {
		return "", err
	}
	traffic, err := net.ListenPacket("udp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	defer traffic.Close() //nolint:errcheck // It only ends the loop below.
	go func() {
		for err := error(nil); err == nil; {
			_, err = traffic.WriteTo(nil, traffic.LocalAddr())
		}
	}()
	for range total {
		fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_DGRAM, 0)
		if err != nil {
			return "", err
		}
		err = syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_TIMESTAMP, 1)
		time.Sleep(time.Microsecond) // A kernel worker thread does the switching.
		if err := errors.Join(err, syscall.Close(fd)); err != nil {
			return "", err
		}
		time.Sleep(time.Microsecond)
	}
	return args[0], nil
}
