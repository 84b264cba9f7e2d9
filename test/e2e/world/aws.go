//go:build e2e

package world

import (
	"bufio"
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// AWS is an object store that checks each request's SigV4 signature, by the specification and without the SDK.
type AWS struct {
	KeyID, Secret, SessionToken string

	objects sync.Map
}

// Object returns what was stored at a path.
func (a *AWS) Object(path string) []byte {
	stored, _ := a.objects.Load(path)
	body, _ := stored.([]byte)
	return body
}

func (a *AWS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	fail := func(status int, code string) {
		w.WriteHeader(status)
		_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code></Error>", code)
	}
	switch {
	case !a.verifies(r, body):
		fail(http.StatusForbidden, "SignatureDoesNotMatch")
	case r.Method == http.MethodPost:
		_, _ = fmt.Fprint(w, "verified")
	case r.Method == http.MethodPut:
		if strings.Contains(r.Header.Get("Content-Encoding"), "aws-chunked") {
			body = unchunk(body)
		}
		a.objects.Store(r.URL.Path, body)
	case r.URL.Query().Has("list-type"):
		_, _ = fmt.Fprint(w, "<ListBucketResult></ListBucketResult>")
	case a.Object(r.URL.Path) == nil:
		fail(http.StatusNotFound, "NoSuchKey")
	default:
		_, _ = w.Write(a.Object(r.URL.Path))
	}
}

func unchunk(body []byte) (data []byte) {
	for chunks := bufio.NewReader(bytes.NewReader(body)); ; {
		var size int
		if _, _ = fmt.Fscanf(chunks, "%x\n", &size); size == 0 {
			return data
		}
		chunk := make([]byte, size+2)
		_, _ = io.ReadFull(chunks, chunk)
		data = append(data, chunk[:size]...)
	}
}

var authorization = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=([^/]+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)$`)

func (a *AWS) verifies(r *http.Request, body []byte) bool {
	match := authorization.FindStringSubmatch(r.Header.Get("Authorization"))
	if match == nil || match[1] != a.KeyID || r.Header.Get("X-Amz-Security-Token") != a.SessionToken {
		return false
	}
	scope, signedHeaders := match[2], match[3]
	var query []string
	for _, key := range slices.Sorted(maps.Keys(r.URL.Query())) {
		query = append(query, key+"="+strings.ReplaceAll(url.QueryEscape(r.URL.Query().Get(key)), "+", "%20"))
	}
	var headers strings.Builder
	for name := range strings.SplitSeq(signedHeaders, ";") {
		value := strings.Join(r.Header.Values(name), ",")
		if name == "host" {
			value = r.Host
		}
		fmt.Fprintf(&headers, "%s:%s\n", name, value)
	}
	payload := r.Header.Get("X-Amz-Content-Sha256")
	if !strings.Contains(payload, "UNSIGNED") {
		payload = fmt.Sprintf("%x", sha256.Sum256(body))
	}
	canonical := strings.Join([]string{r.Method, r.URL.EscapedPath(), strings.Join(query, "&"), headers.String(), signedHeaders, payload}, "\n")
	toSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", r.Header.Get("X-Amz-Date"), scope, sha256.Sum256([]byte(canonical)))
	key := []byte("AWS4" + a.Secret)
	for _, part := range append(strings.Split(scope, "/"), toSign) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(part))
		key = mac.Sum(nil)
	}
	return fmt.Sprintf("%x", key) == match[4]
}
