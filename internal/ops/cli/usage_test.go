package cli

import (
	"bufio"
	"context"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/agentvm/agentvm/internal/audit"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/usage"
)

// meteredNode has three containers that ran one after another for 10 seconds, from the start of the year 2000.
func meteredNode(t *testing.T) (config string) {
	node, config := scratchNode(t)
	synctest.Test(t, func(t *testing.T) {
		for _, c := range []audit.Identity{
			{Sandbox: "aaa", Namespace: "default", Name: "web"},
			{Sandbox: "bbb", Namespace: "default", Name: "web"},
			{Sandbox: "ccc", Namespace: "k8s.io", Name: "=1+1\x1b[2J", PodNamespace: "team"},
		} {
			m := usage.Start(node, usage.Subject{Identity: c, VCPUs: 2}, func() usage.Counters { return usage.Counters{Sent: 100} })
			time.Sleep(10 * time.Second)
			if err := m.Close(); err != nil {
				t.Fatal(err)
			}
		}
	})
	return config
}

func TestUsageSelects(t *testing.T) {
	config := meteredNode(t)
	for args, want := range map[string]string{
		"":                             "aaa 20 100;bbb 20 100;ccc 20 100;",
		"web":                          "bbb 20 100;",
		"aa --records":                 "aaa 20 100;",
		"team/c":                       "ccc 20 100;",
		"--by namespace":               " 40 200; 20 100;",
		"--since 7d":                   "",
		"--until 2000-01-01":           "",
		"--since 2000-01-01T00:00:15Z": "bbb 10 50;ccc 20 100;",

		"--until 2000-01-01T01:00:15+01:00":      "aaa 20 100;bbb 10 50;",
		"--since 2000-01-01T00:00:15Z --records": "bbb 20 100;ccc 20 100;",
	} {
		stdout, stderr, status := run(append(strings.Fields("usage --json "+args), config)...)
		var rows []usageSum
		err, got := json.Unmarshal([]byte(stdout), &rows), ""
		for _, r := range rows {
			got += fmt.Sprint(r.Sandbox, " ", r.VCPUSeconds, " ", r.Sent, ";")
		}
		if got != want || err != nil || status != 0 {
			t.Errorf("%s: %q, want %q; %v, %s", args, got, want, err, stderr)
		}
	}
	for args, want := range map[string]string{
		"zzz": "no such container", "--since soon": "not a time", "--until=-1h": "not a time", "--since 1h --until 2h": "before",
		"--format xml": "table, csv or json", "--json --format csv": "contradicts", "--by pod": "sandbox or namespace",
		"--records --by namespace": "only one",
	} {
		if _, stderr, status := run(append(strings.Fields("usage "+args), config)...); status == 0 || !strings.Contains(stderr, want) {
			t.Errorf("%s: %q, status %d", args, stderr, status)
		}
	}
}

func TestUsageFormats(t *testing.T) {
	config := meteredNode(t)
	for _, mode := range []string{"--by=sandbox", "--records"} {
		if table, _, _ := run("usage", "ccc", mode, config); !strings.Contains(table, `=1+1\x1b[2J`) || !strings.Contains(table, "20.0") {
			t.Errorf("%s: the table is\n%s", mode, table)
		}
		asCSV, _, _ := run("usage", "ccc", mode, "--format=csv", config)
		asJSON, _, _ := run("usage", "ccc", mode, "--format=json", config)
		var objects []map[string]any
		lines, err := csv.NewReader(strings.NewReader(asCSV)).ReadAll()
		if err != nil || len(lines) != 2 || json.Unmarshal([]byte(asJSON), &objects) != nil {
			t.Fatalf("%s: %v\n%s%s", mode, err, asCSV, asJSON)
		}
		objects[0]["name"], objects[0]["open"] = `'=1+1\x1b[2J`, false
		for i, name := range lines[0] {
			if want := fmt.Sprint(objects[0][name]); lines[1][i] != want {
				t.Errorf("%s: %s is %q, want %q", mode, name, lines[1][i], want)
			}
		}
	}
}

func TestMetricsServes(t *testing.T) {
	node, config := scratchNode(t)
	if _, stderr, status := run("metrics", "--listen=9464", config); status == 0 || !strings.Contains(stderr, "HOST:PORT") {
		t.Errorf("a port alone: %q, status %d", stderr, status)
	}

	cmd := metricsCommand(func() (settings.Node, error) { return node, nil })
	printed, out := io.Pipe()
	cmd.SetArgs([]string{"--listen=127.0.0.1:0"})
	cmd.SetOut(out)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ended := make(chan error, 1)
	go func() {
		ended <- cmd.ExecuteContext(ctx)
		_ = out.Close()
	}()
	url, _ := bufio.NewReader(printed).ReadString('\n')
	url = strings.TrimSpace(url)
	var idle []net.Conn
	for range maxScrapers {
		conn, err := net.Dial("tcp", strings.Split(url, "/")[2])
		if err != nil {
			t.Fatal(err)
		}
		defer conn.Close() //nolint:errcheck // Nothing was sent.
		idle = append(idle, conn)
	}
	if response, err := (&http.Client{Timeout: 100 * time.Millisecond}).Get(url); err == nil {
		t.Error("a connection past the limit was served", response.Body.Close())
	}
	_ = idle[0].Close()
	response, err := http.Get(url)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	page, _ := io.ReadAll(response.Body)
	if !strings.Contains(string(page), "agentvm_scrape_incomplete 0\n") || !strings.Contains(response.Header.Get("Content-Type"), "0.0.4") {
		t.Errorf("served %v\n%s", response.Header, page)
	}
	stop()
	if err := <-ended; err != nil {
		t.Error(err)
	}
}
