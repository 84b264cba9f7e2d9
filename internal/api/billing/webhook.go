// Package billing asks the operator's webhook whether a token may run sandboxes, and remembers which tokens it has refused.
package billing

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/agentvm/agentvm/internal/api/config"
	"github.com/agentvm/agentvm/internal/usage"
)

// The values of Event.Type.
const (
	Create = "create"
	Check  = "check"
	Wake   = "wake"
)

// Event is the body of a request to the webhook.
type Event struct {
	Version int    `json:"version"`
	Type    string `json:"type"`
	Token   string `json:"token"`
	// Container is set for Create, and describes the sandbox that would be created.
	Container *Container `json:"container,omitempty"`
	// Containers and Days are set for Check. The days are yesterday and today.
	Containers []Container `json:"containers,omitempty"`
	Days       []Day       `json:"days,omitempty"`
}

// Container describes a sandbox to the webhook.
type Container struct {
	ID       string `json:"id,omitempty"`
	Status   string `json:"status,omitempty"`
	Image    string `json:"image,omitempty"`
	Template string `json:"template,omitempty"`
	Memory   int64  `json:"memory_bytes"`
	Parent   string `json:"parent_id,omitempty"`
}

// Day is a token's usage on one day in UTC, so far.
type Day struct {
	Day      string  `json:"day"`
	Cost     float64 `json:"cost"`
	Currency string  `json:"currency"`
	usage.Amounts
}

// Verdict is the webhook's answer. Message is shown to the token's holder.
type Verdict struct {
	Allow   bool
	Message string
}

// Webhook calls the operator's endpoint. Its signatures follow Standard Webhooks, so that standard's libraries can verify them.
type Webhook struct {
	url    string
	key    []byte
	client http.Client
}

// NewWebhook reads the secret file, which contains either "whsec_" and the key in base64, or the raw key.
func NewWebhook(b config.Billing) (*Webhook, error) {
	key, err := os.ReadFile(b.SecretFile)
	key = bytes.TrimSpace(key)
	if encoded, ok := strings.CutPrefix(string(key), "whsec_"); ok {
		key, err = base64.StdEncoding.DecodeString(encoded)
	}
	if err == nil && len(key) < 24 {
		err = errors.New("it has fewer than 24 bytes")
	}
	if err != nil {
		return nil, fmt.Errorf("read the secret in billing.secret_file, %s: %w", b.SecretFile, err)
	}
	return &Webhook{b.URL, key, http.Client{
		Timeout:       time.Duration(b.Timeout),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

// Ask sends an event. It fails unless the webhook clearly allows or refuses.
func (w *Webhook) Ask(ctx context.Context, event Event) (Verdict, error) {
	request, err := w.request(ctx, event)
	if err != nil {
		return Verdict{}, err
	}
	response, err := w.client.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err // The URL may contain a secret.
	}
	if err != nil {
		return Verdict{}, fmt.Errorf("ask the billing webhook: %w", err)
	}
	defer response.Body.Close() //nolint:errcheck // It is only read.
	if response.StatusCode != http.StatusOK {
		return Verdict{}, fmt.Errorf("the billing webhook answered with status %d, not 200", response.StatusCode)
	}
	var answer struct {
		Allow   *bool  `json:"allow"`
		Message string `json:"message"`
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, 16<<10)).Decode(&answer); err != nil || answer.Allow == nil {
		return Verdict{}, errors.New(`the billing webhook's answer is not JSON with "allow": true or false`)
	}
	return Verdict{*answer.Allow, answer.Message}, nil
}

func (w *Webhook) request(ctx context.Context, event Event) (*http.Request, error) {
	event.Version = 1
	body, err := json.Marshal(event)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	id, now := "msg_"+rand.Text(), strconv.FormatInt(time.Now().Unix(), 10)
	mac := hmac.New(sha256.New, w.key)
	mac.Write(append([]byte(id+"."+now+"."), body...))
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Webhook-Id", id)
	request.Header.Set("Webhook-Timestamp", now)
	request.Header.Set("Webhook-Signature", "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	return request, nil
}
