package cli

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/net/netutil"

	"github.com/agentvm/agentvm/internal/ops/prometheus"
	"github.com/agentvm/agentvm/internal/settings"
)

// maxScrapers is how many connections are served at once. Further connections wait.
const maxScrapers = 64

func metricsCommand(load nodeLoader) *cobra.Command {
	cmd := newCommand("metrics", "Serve this node's sandboxes and their usage to Prometheus",
		example{"Serve the metrics at http://127.0.0.1:9464/metrics", "sudo agentvm metrics"})
	address := cmd.Flags().String("listen", "127.0.0.1:9464", "the address to serve /metrics on, without authentication")
	cmd.RunE = load.then(func(node settings.Node, _ []string) error {
		if _, _, err := net.SplitHostPort(*address); err != nil {
			return fmt.Errorf("--listen: %q is not HOST:PORT, such as 127.0.0.1:9464", *address)
		}
		listener, err := net.Listen("tcp", *address)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(cmd.OutOrStdout(), "http://%s/metrics\n", listener.Addr()); err != nil {
			return errors.Join(err, listener.Close())
		}
		server := &http.Server{
			Handler:     metricsHandler(node, func(err error) { cmd.PrintErrln("agentvm:", err) }),
			ReadTimeout: 10 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 16 << 10,
		}
		defer context.AfterFunc(cmd.Context(), func() { _ = server.Close() })()
		if err := server.Serve(netutil.LimitListener(listener, maxScrapers)); !errors.Is(err, http.ErrServerClosed) {
			return err
		}
		return nil
	})
	return cmd
}

// metricsHandler reads the node at most once a second, which is as often as the meters write.
func metricsHandler(node settings.Node, report func(error)) http.Handler {
	var (
		mu       sync.Mutex // guards the variables below
		page     []byte
		made     time.Time
		reported string
	)
	current := func() []byte {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(made) >= time.Second {
			var err error
			page, err = prometheus.Page(node, newNamer(node))
			if err != nil && err.Error() != reported {
				report(err)
			}
			made, reported = time.Now(), fmt.Sprint(err)
		}
		return page
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", prometheus.ContentType)
		_, _ = w.Write(current()) // A write fails only if the scraper has disconnected.
	})
	return mux
}
