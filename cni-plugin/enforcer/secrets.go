package enforcer

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/containerd/log"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/policy"
	"github.com/agentvm/agentvm/internal/settings"
	"github.com/agentvm/agentvm/internal/sys/tail"
)

const (
	// MaxSecret is the size limit of a secret's file, or of its command's output.
	MaxSecret      = 64 << 10
	commandTimeout = 30 * time.Second
	awsKeyPrefix   = "AKIA"
	// retryAfter keeps a guest from running a failing command as often as it likes.
	retryAfter = 2 * time.Second
)

// newPlaceholder returns a random placeholder. For AWS it looks like a key ID, because AWS tools check the format.
func newPlaceholder(c *policy.Credential) string {
	if c.AWS {
		return awsKeyPrefix + rand.Text()[:16]
	}
	return "agentvm_placeholder_" + strings.ToLower(rand.Text())
}

// secrets reads the credentials' real values. No other code in the shim holds a secret.
type secrets struct {
	mu   sync.Mutex
	byID map[string]*source // guarded by mu
}

type source struct {
	*policy.Credential
	timeout time.Duration

	mu      sync.Mutex // guards the cached result below
	secret  protocol.Secret
	err     error
	expires time.Time
}

func (s *secrets) use(credentials []*policy.Credential, node settings.Node) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.byID = map[string]*source{}
	for _, c := range credentials {
		s.byID[c.ID()] = &source{Credential: c, timeout: node.Deadline(commandTimeout)}
	}
}

// fetch reads a secret's file on every call, so that a rotation takes effect at once. A command's output is cached.
func (s *secrets) fetch(id string) (protocol.Secret, error) {
	s.mu.Lock()
	from := s.byID[id]
	s.mu.Unlock()
	if from == nil {
		return protocol.Secret{}, fmt.Errorf("the policy has no credential %s", id)
	}
	from.mu.Lock()
	defer from.mu.Unlock()
	if time.Now().Before(from.expires) {
		return from.secret, from.err
	}
	failedBefore := from.err != nil
	if from.File != "" {
		from.secret, from.err = readSecretFile(from.Credential)
	} else {
		from.run()
	}
	if from.err != nil && !failedBefore {
		log.L.WithError(from.err).Errorf("the credential %s is not available", id)
	}
	return from.secret, from.err
}

func (s *source) run() {
	ctx, cancel := context.WithTimeout(context.Background(), s.timeout)
	defer cancel()
	var stdout limitedBuffer
	stderr := tail.New()
	cmd := exec.CommandContext(ctx, s.Command[0], s.Command[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.Dir, cmd.WaitDelay = &stdout, stderr, "/", time.Second
	var expiry time.Time
	switch err := cmd.Run(); {
	case err != nil && !errors.Is(err, exec.ErrWaitDelay):
		s.err = fmt.Errorf("run %s: %w: %s", s.Command[0], err, stderr)
	case s.AWS:
		s.secret, expiry, s.err = parseProcessKeys(stdout.bytes)
	default:
		s.secret.Value, s.err = CleanSecret(stdout.bytes)
	}
	lasts := s.Refresh
	if !expiry.IsZero() {
		lasts = min(lasts, max(time.Until(expiry)-time.Minute, retryAfter))
	}
	if s.err != nil {
		s.secret, lasts = protocol.Secret{}, retryAfter
	}
	s.expires = time.Now().Add(lasts)
}

type limitedBuffer struct{ bytes []byte }

func (b *limitedBuffer) Write(p []byte) (int, error) {
	b.bytes = append(b.bytes, p...)
	if len(b.bytes) > MaxSecret {
		return 0, errTooLong
	}
	return len(p), nil
}

var errTooLong = errors.New("the secret is over 64 KiB")

// CleanSecret drops a byte order mark and one final LF or CRLF, and refuses what no header can hold. Its errors never
// show the value.
func CleanSecret(content []byte) (string, error) {
	value := strings.TrimPrefix(string(content), "\ufeff")
	if line, ok := strings.CutSuffix(value, "\n"); ok {
		value = strings.TrimSuffix(line, "\r")
	}
	switch {
	case len(content) > MaxSecret:
		return "", errTooLong
	case value == "":
		return "", errors.New("the secret is empty")
	case strings.ContainsFunc(value, unicode.IsControl):
		return "", errors.New("the secret has more than one line, or a control character")
	}
	return value, nil
}

func readSecretFile(c *policy.Credential) (secret protocol.Secret, err error) {
	f, err := os.Open(c.File)
	if err != nil {
		return secret, err
	}
	defer f.Close() //nolint:errcheck // It is only read.
	content, err := io.ReadAll(io.LimitReader(f, MaxSecret+1))
	if err == nil && c.AWS {
		secret, err = parseProfile(content, cmp.Or(c.Profile, "default"))
	} else if err == nil {
		secret.Value, err = CleanSecret(content)
	}
	if err != nil {
		return protocol.Secret{}, fmt.Errorf("%s: %w", c.File, err)
	}
	return secret, nil
}

// parseProfile reads the static keys of one profile, from a file like ~/.aws/credentials.
func parseProfile(content []byte, profile string) (secret protocol.Secret, err error) {
	fields := map[string]*string{"aws_access_key_id": &secret.KeyID, "aws_secret_access_key": &secret.Value, "aws_session_token": &secret.SessionToken}
	inProfile := false
	for line := range strings.Lines(string(bytes.TrimPrefix(content, []byte("\ufeff")))) {
		line = strings.TrimSpace(line)
		if section, ok := strings.CutPrefix(line, "["); ok {
			section, _, _ = strings.Cut(section, "]")
			inProfile = strings.TrimSpace(strings.TrimPrefix(section, "profile ")) == profile
		} else if key, value, _ := strings.Cut(line, "="); inProfile {
			if field, words := fields[strings.ToLower(strings.TrimSpace(key))], strings.Fields(value); field != nil && len(words) > 0 {
				*field = strings.Trim(words[0], `"'`)
			}
		}
	}
	if secret.KeyID == "" || secret.Value == "" {
		return protocol.Secret{}, fmt.Errorf("the profile [%s] needs aws_access_key_id and aws_secret_access_key", profile)
	}
	return secret, nil
}

// parseProcessKeys reads the output of an AWS credential_process.
func parseProcessKeys(output []byte) (protocol.Secret, time.Time, error) {
	var keys struct {
		AccessKeyID, SecretAccessKey, SessionToken string
		Expiration                                 time.Time
	}
	if json.Unmarshal(output, &keys) != nil || keys.AccessKeyID == "" || keys.SecretAccessKey == "" {
		return protocol.Secret{}, time.Time{}, errors.New("the command must print JSON with AccessKeyId and SecretAccessKey, as a credential_process does")
	}
	return protocol.Secret{KeyID: keys.AccessKeyID, Value: keys.SecretAccessKey, SessionToken: keys.SessionToken}, keys.Expiration, nil
}

// Available checks that each credential's file or program exists, and leaves out optional credentials that lack it.
func Available(all []*policy.Credential) (available []*policy.Credential, err error) {
	for _, c := range all {
		if c.File != "" {
			_, err = readSecretFile(c)
		} else {
			_, err = exec.LookPath(c.Command[0])
		}
		switch missing := errors.Is(err, fs.ErrNotExist) || errors.Is(err, exec.ErrNotFound); {
		case missing && c.Optional:
		case missing && c.File != "":
			return nil, fmt.Errorf("the credential %s has no file %s: `agentvm secret set` writes one", c.ID(), c.File)
		case err != nil:
			return nil, fmt.Errorf("the credential %s: %w", c.ID(), err)
		default:
			available = append(available, c)
		}
	}
	return available, nil
}
