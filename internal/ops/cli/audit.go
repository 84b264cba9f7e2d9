package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/host/capture"
	"github.com/agentvm/agentvm/internal/host/network"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

func auditCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("audit CONTAINER", "Show the connections that a container made or was denied",
		example{"Watch what the container web connects to, and which rule decides", "sudo agentvm audit web --follow"})
	follow := cmd.Flags().BoolP("follow", "f", false, "keep printing new records until the container stops")
	asJSON := cmd.Flags().Bool("json", false, "print JSON Lines")
	cmd.RunE = load.then(func(node settings.Node, args []string) error {
		trail, alive, err := findTrail(node, args[0])
		if err != nil {
			return err
		}
		return trail.Read(cmd.Context(), func() bool { return *follow && alive() }, func(r audit.Record) error {
			if *asJSON {
				return json.NewEncoder(cmd.OutOrStdout()).Encode(r)
			}
			_, err := fmt.Fprintln(cmd.OutOrStdout(), readable(r))
			return err
		})
	})
	return cmd
}

func readable(r audit.Record) string {
	var notes []string
	note := func(when bool, text string) {
		if when {
			notes = append(notes, text)
		}
	}
	note(r.Protocol != "" && r.Protocol != "tcp" && r.Event != audit.Lookup, r.Protocol)
	note(r.Address.IsValid() && !strings.Contains(r.Target, r.Address.String()), "at "+r.Address.String())
	note(r.Detail != "", r.Detail)
	note(len(r.Answers) > 0, strings.Trim(fmt.Sprint(r.Answers), "[]"))
	note(r.Count > 0, fmt.Sprint(r.Count, " records"))
	if r.Sent != nil && r.Received != nil {
		note(true, fmt.Sprintf("sent %d, received %d bytes", *r.Sent, *r.Received))
	}
	words := append([]string{r.Time.Local().Format("2006-01-02 15:04:05.000"), fmt.Sprintf("%-5s %-10s %s", r.Verdict, r.Event, r.Target)}, notes...)
	return tail.Printable(strings.Join(words, "  ") + "  [" + r.Rule + "]")
}

func captureCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("capture CONTAINER [FILE]", "Record a container's packets as pcapng, until it stops or you press Ctrl-C",
		example{"Record the traffic of the container web in a file for Wireshark", "sudo agentvm capture web web.pcapng"})
	path := cmd.Flags().StringP("output", "o", "-", "the `FILE` to write, or - for standard output")
	cmd.Flags().StringVarP(path, "write", "w", "-", "the `FILE` to write: tcpdump's name for --output")
	cmd.RunE = load.then(func(node settings.Node, args []string) (err error) {
		if len(args) == 2 {
			*path = args[1]
		}
		record, err := findSandbox(node, args[0])
		if err != nil {
			return err
		}
		out := cmd.OutOrStdout()
		if f, ok := out.(*os.File); ok && *path == "-" && term.IsTerminal(int(f.Fd())) {
			return errors.New("a capture is binary: name a file, or pipe it to `tshark -r -`")
		}
		tap, err := openTap(record.TaskPID)
		if err != nil {
			return err
		}
		if *path != "-" {
			f, createErr := os.OpenFile(*path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
			if createErr != nil {
				return createErr
			}
			defer func() { err = errors.Join(err, f.Close()) }()
			out = f
		}
		if _, err := out.Write(capture.Header()); err != nil {
			return err
		}
		go func() { <-cmd.Context().Done(); tap.Stop() }()
		go func() { awaitExit(record.VMMPID); tap.Stop() }()
		lost, err := tap.Run(out)
		if lost > 0 {
			cmd.PrintErrf("agentvm: %d packets came too fast, and are not in the capture\n", lost)
		}
		return err
	})
	return cmd
}

func openTap(pid int) (tap *capture.Tap, err error) {
	netns, err := network.Open(fmt.Sprintf("/proc/%d/ns/net", pid), nil)
	if err != nil {
		return nil, err
	}
	err = netns.Do(func() error {
		tap, err = capture.Open()
		return err
	})
	return tap, errors.Join(err, netns.Close())
}

func awaitExit(pid int) {
	fd, err := unix.PidfdOpen(pid, 0)
	for again := err == nil; again; again = err == unix.EINTR {
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, -1)
	}
}
