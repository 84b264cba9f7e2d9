package api

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

// identify returns the name of the caller's token, and a context for the request that is cancelled if the token is revoked.
func (s *Server) identify(r *http.Request) (name string, _ context.Context, err error) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	token = strings.TrimSpace(token)
	if !strings.EqualFold(scheme, "Bearer") {
		token = browserToken(r)
	}
	// Only root can open the Unix socket, so it needs no token. OpenAI's clients always send a key, so a foreign key is ignored.
	if _, unix := r.Context().Value(http.LocalAddrContextKey).(*net.UnixAddr); unix && !strings.HasPrefix(token, tokens.Prefix) {
		return tokens.Local, r.Context(), nil
	}
	store := tokens.Store(s.gate.Settings.TokenDir)
	if name, err = store.Check(token); errors.Is(err, tokens.ErrUnknown) {
		err = fmt.Errorf("%w: send `Authorization: Bearer TOKEN`, with one from `agentvm token create`", err)
	}
	if err != nil {
		return "", nil, err
	}
	return name, store.WhileValid(r.Context(), token), nil
}

// browserToken reads a token from the WebSocket subprotocols, the only header that a web page can set on a WebSocket. Only the
// terminal route accepts it, because the port proxy would forward the header to the sandbox.
func browserToken(r *http.Request) string {
	if !strings.HasSuffix(r.Pattern, "/terminal") {
		return ""
	}
	for protocol := range strings.SplitSeq(strings.Join(r.Header.Values("Sec-WebSocket-Protocol"), ","), ",") {
		if token, ok := strings.CutPrefix(strings.TrimSpace(protocol), "bearer."); ok {
			return token
		}
	}
	return ""
}

// checkOrigin refuses a browser's request from an origin that the settings do not list. That includes pages that a sandbox
// serves, whose origin is "null".
func (s *Server) checkOrigin(r *http.Request) error {
	origin := r.Header.Get("Origin")
	if origin == "" || origin == "http://"+r.Host || origin == "https://"+r.Host || slices.Contains(s.gate.Settings.Origins, origin) {
		return nil
	}
	return fmt.Errorf("%w: the origin %.200q is not in this server's settings", backend.ErrForbidden, origin)
}
