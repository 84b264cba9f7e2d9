package openai

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tokens"
)

// recheckEvery is how soon a request ends after its token has been removed or replaced.
const recheckEvery = time.Second

var errRevoked = fmt.Errorf("%w: it was removed or replaced during the request", tokens.ErrUnknown)

// identify returns the name of the caller's token, and a context for the request that ends with errRevoked if the
// token stops being valid.
func (s *Server) identify(r *http.Request) (name string, _ context.Context, err error) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if token = strings.TrimSpace(token); !strings.EqualFold(scheme, "Bearer") {
		token = browserToken(r)
	}
	// Only root can open the socket. OpenAI's clients insist on a key, so there one that is not ours counts as none.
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
	return name, whileValid(r.Context(), store, token), nil
}

// whileValid watches the token until ctx ends. A store that cannot be read for a moment ends nothing.
func whileValid(ctx context.Context, store tokens.Store, token string) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		for {
			select {
			case <-ctx.Done():
				return
			case <-time.After(recheckEvery):
				if _, err := store.Check(token); errors.Is(err, tokens.ErrUnknown) {
					cancel(errRevoked)
				}
			}
		}
	}()
	return ctx
}

func isRevoked(ctx context.Context) bool { return errors.Is(context.Cause(ctx), errRevoked) }

// browserToken finds a token among the subprotocols, the only header that a page can set on a WebSocket. It counts
// for the terminal alone, since a port would pass it on.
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

// checkOrigin refuses what a browser sends for a page that the operator has not named. That includes a sandbox's
// pages, whose origin is "null".
func (s *Server) checkOrigin(r *http.Request) error {
	origin := r.Header.Get("Origin")
	if origin == "" || origin == "http://"+r.Host || origin == "https://"+r.Host || slices.Contains(s.gate.Settings.Origins, origin) {
		return nil
	}
	return fmt.Errorf("%w: the origin %.200q is not in this server's settings", backend.ErrForbidden, origin)
}
