//go:build e2e

package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func init() {
	attempts["ipset"], attempts["ipvs"] = useIPSet, addVirtualServer
	attempts["userfaultfd"], attempts["hugepages"] = openUserfaultfd, countHugePages
	attempts["mtimes"], attempts["now"], attempts["setclock"] = compareMtimes, readClock, moveClock
}

// ipset NAME ADDRESS makes a set that holds the address.
func useIPSet(args []string) (string, error) {
	if err := netlink.IpsetCreate(args[0], "hash:ip", netlink.IpsetCreateOptions{}); err != nil {
		return "", err
	}
	return "ok", netlink.IpsetAdd(args[0], &netlink.IPSetEntry{IP: net.ParseIP(args[1]).To4()})
}

// ipvs ADDRESS adds a round-robin service on TCP port 80.
func addVirtualServer(args []string) (string, error) {
	const addService = 1154 // IP_VS_SO_SET_ADD, which takes a struct ip_vs_service_user
	service := make([]byte, 44)
	binary.NativeEndian.PutUint16(service, unix.IPPROTO_TCP)
	copy(service[4:], net.ParseIP(args[0]).To4())
	binary.BigEndian.PutUint16(service[8:], 80)
	copy(service[16:], "rr")
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return "", err
	}
	return "ok", unix.SetsockoptString(fd, unix.IPPROTO_IP, addService, string(service))
}

func openUserfaultfd([]string) (string, error) {
	const userModeOnly = 1
	if _, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, userModeOnly, 0, 0); errno != 0 {
		return "", errno
	}
	return "ok", nil
}

// hugepages reports whether touched memory is in huge pages, first without asking for them and then after asking.
func countHugePages([]string) (result string, err error) {
	for _, advice := range []int{unix.MADV_NORMAL, unix.MADV_HUGEPAGE} {
		memory, err := unix.Mmap(-1, 0, 8<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err == nil {
			err = unix.Madvise(memory, advice)
		}
		if err != nil {
			return "", err
		}
		memory[4<<20] = 1
		usage, err := os.ReadFile("/proc/self/smaps_rollup")
		if err != nil {
			return "", err
		}
		_, rest, _ := strings.Cut(string(usage), "AnonHugePages:")
		result += fmt.Sprintln(strings.Fields(rest)[0] != "0")
	}
	return result, nil
}

// mtimes DIRECTORY... writes files, and reports the first whose modification time is in the future.
func compareMtimes(dirs []string) (string, error) {
	for _, dir := range dirs {
		for range 10 {
			file, err := os.CreateTemp(dir, "")
			if err != nil {
				return "", err
			}
			info, err := file.Stat()
			now := time.Now()
			if err := errors.Join(err, file.Close()); err != nil {
				return "", err
			}
			if ahead := info.ModTime().Sub(now); ahead > 0 {
				return fmt.Sprint("a file in ", dir, " is ", ahead, " in the future"), nil
			}
		}
	}
	return "ok", nil
}

func readClock([]string) (string, error) { return fmt.Sprint(time.Now().UnixNano()), nil }

// setclock DURATION moves the clock. It works only in a guest, so that it never moves another machine's clock.
func moveClock(args []string) (string, error) {
	if release, _ := os.ReadFile("/proc/sys/kernel/osrelease"); !strings.HasSuffix(string(release), "-agentvm\n") {
		return "", errors.New("this is not a guest")
	}
	by, err := time.ParseDuration(args[0])
	if err != nil {
		return "", err
	}
	now := unix.NsecToTimespec(time.Now().Add(by).UnixNano())
	return "ok", unix.ClockSettime(unix.CLOCK_REALTIME, &now)
}
