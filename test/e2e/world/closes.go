//go:build e2e

package world

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"
)

// addClosingHandlers adds the handlers that work on the connection itself, in HTTP/1.
func (w *World) addClosingHandlers() {
	const head = "HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\n"
	raw := func(pattern string, serve func(io.ReadWriter, *http.Request)) {
		w.Mux.HandleFunc(pattern, func(out http.ResponseWriter, r *http.Request) {
			conn, _, err := http.NewResponseController(out).Hijack()
			if err != nil {
				http.Error(out, err.Error(), http.StatusHTTPVersionNotSupported)
				return
			}
			serve(conn, r)
			_ = conn.Close()
		})
	}
	// This handler closes without a Connection: close header, as a server does when its keep-alive timeout ends.
	raw("/then-close", func(conn io.ReadWriter, _ *http.Request) { _, _ = fmt.Fprint(conn, head+"first last") })
	// This handler responds once the client has half-closed, and pauses in the middle of the response.
	raw("/after-half-close/{seconds}", func(conn io.ReadWriter, r *http.Request) {
		seconds, _ := strconv.Atoi(r.PathValue("seconds"))
		_, _ = io.Copy(io.Discard, conn)
		_, _ = fmt.Fprint(conn, head+"first ")
		time.Sleep(time.Duration(seconds) * time.Second)
		_, _ = fmt.Fprint(conn, "last")
	})
}
