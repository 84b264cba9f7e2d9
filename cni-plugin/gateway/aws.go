package gateway

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"html"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/policy"
)

const (
	sigV4 = "AWS4-HMAC-SHA256"
	// A body is held in memory to be hashed, unless the client has sent its hash, as it does for S3.
	maxSmallBody, maxHashedBody = 32 << 10, 16 << 20
)

// largeBodies is a semaphore for the bodies over maxSmallBody that are in memory.
var largeBodies = make(chan struct{}, 2)

// awsRefusal is an error that an AWS client can show.
type awsRefusal struct{ service, reason string }

func (e awsRefusal) Error() string { return e.reason }

func (e awsRefusal) write(w http.ResponseWriter, r *http.Request) {
	const code = "AgentVMRefused"
	message := "agentvm: " + e.reason
	body, kind := fmt.Sprintf("<Error><Code>%s</Code><Message>%s</Message></Error>", code, html.EscapeString(message)), "application/xml"
	if strings.Contains(r.Header.Get("Content-Type"), "form-urlencoded") {
		body = "<ErrorResponse>" + body + "</ErrorResponse>"
	} else if e.service != "s3" {
		encoded, _ := json.Marshal(map[string]string{"__type": code, "message": message}) // Strings always encode.
		body, kind = string(encoded), "application/json"
	}
	w.Header().Set("Content-Type", kind)
	w.WriteHeader(http.StatusForbidden)
	_, _ = io.WriteString(w, body) // The guest may have gone.
}

// signature is a parsed SigV4 Authorization header.
type signature struct {
	keyID, region, service string
	headers                []string
}

func parseSignature(r *http.Request) (s signature, err error) {
	scheme, rest, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	for field := range strings.SplitSeq(rest, ",") {
		switch key, value, _ := strings.Cut(strings.TrimSpace(field), "="); key {
		case "SignedHeaders":
			s.headers = strings.Split(value, ";")
		case "Credential":
			if scope := strings.Split(value, "/"); len(scope) >= 4 {
				s.keyID, s.region, s.service = scope[0], scope[2], scope[len(scope)-2]
			}
		}
	}
	mode := r.Header.Get("X-Amz-Content-Sha256")
	switch {
	case scheme == "AWS4-ECDSA-P256-SHA256":
		mode = "SigV4A (" + scheme + ")"
	case scheme == "AWS" || r.URL.Query().Has("AWSAccessKeyId"):
		mode, s.service = "Signature Version 2", "s3"
	case r.URL.Query().Has("X-Amz-Credential"):
		mode, s.service = "a presigned URL", "s3"
	case scheme != sigV4 || s.service == "":
		mode = "anything but " + sigV4
	case !strings.HasPrefix(mode, "STREAMING-AWS4"):
		return s, nil
	}
	return s, awsRefusal{s.service, fmt.Sprintf("this signing mode cannot be signed again with the real key: %.80s", mode)}
}

// resign replaces the dummy key's signature with the real key's. The caller calls release when the request is over.
func resign(r *http.Request, c *policy.Credential, dummyKeyID string, secret protocol.Secret) (release func(), err error) {
	release = func() {}
	s, err := parseSignature(r)
	switch {
	case err != nil:
		return release, err
	case s.keyID != dummyKeyID:
		return release, awsRefusal{s.service, "the request is not signed with the sandbox's key"}
	// STS and IAM hand out real keys, so a credential must list them explicitly.
	case !slices.Contains(c.Services, s.service) && (len(c.Services) > 0 || slices.Contains([]string{"sts", "iam"}, strings.ToLower(s.service))):
		return release, awsRefusal{s.service, fmt.Sprintf("the service %.40q is not among those of the credential", s.service)}
	}
	hash := r.Header.Get("X-Amz-Content-Sha256")
	if hash == "" {
		if hash, release, err = hashBody(r, s.service); err != nil {
			return release, err
		}
	}
	// Only what the client signed is signed, since other headers may change on the way.
	signed := &http.Request{Method: r.Method, URL: r.URL, Host: r.Host, Header: http.Header{}, ContentLength: r.ContentLength}
	for _, key := range s.headers {
		key = http.CanonicalHeaderKey(key)
		if r.Header[key] != nil && key != "X-Amz-Security-Token" && key != "Connection" && key != "Content-Length" {
			signed.Header[key] = r.Header[key]
		}
	}
	key := aws.Credentials{AccessKeyID: secret.KeyID, SecretAccessKey: secret.Value, SessionToken: secret.SessionToken}
	if err := v4.NewSigner().SignHTTP(r.Context(), key, signed, hash, s.service, s.region, time.Now(), func(o *v4.SignerOptions) {
		o.DisableURIPathEscaping = slices.Contains([]string{"s3", "s3express", "s3-outposts", "s3-object-lambda"}, s.service)
	}); err != nil {
		return release, err
	}
	r.Host = signed.Host
	for _, key := range []string{"Authorization", "X-Amz-Date", "X-Amz-Security-Token"} {
		r.Header.Del(key)
		if signed.Header[key] != nil {
			r.Header[key] = signed.Header[key]
		}
	}
	return release, nil
}

func hashBody(r *http.Request, service string) (hash string, release func(), err error) {
	release = func() {}
	if r.ContentLength < 0 || r.ContentLength > maxSmallBody {
		select {
		case largeBodies <- struct{}{}:
		case <-r.Context().Done():
			return "", release, r.Context().Err()
		}
		release = sync.OnceFunc(func() { <-largeBodies })
	}
	body, err := io.ReadAll(io.LimitReader(r.Body, maxHashedBody+1))
	if err == nil && len(body) > maxHashedBody {
		err = awsRefusal{service, "a body over 16 MiB needs an x-amz-content-sha256 header"}
	}
	r.Body, r.ContentLength, r.TransferEncoding = &releasingBody{*bytes.NewReader(body), release}, int64(len(body)), nil
	sum := sha256.Sum256(body)
	return hex.EncodeToString(sum[:]), release, err
}

// releasingBody frees its memory as soon as it has been sent, because the response may take long.
type releasingBody struct {
	reader  bytes.Reader
	release func()
}

func (b *releasingBody) Read(p []byte) (int, error) {
	n, err := b.reader.Read(p)
	if b.reader.Len() == 0 {
		b.reader.Reset(nil)
		b.release()
	}
	return n, err
}

func (*releasingBody) Close() error { return nil }
