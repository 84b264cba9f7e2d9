//go:build e2e

package world

import (
	"compress/gzip"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
)

var discardLog = log.New(io.Discard, "", 0)

func (w *World) newCertificates() (func(*tls.ClientHelloInfo) (*tls.Certificate, error), error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	from, until := time.Now().Add(-time.Hour), time.Now().AddDate(0, 0, 1)
	ca := &x509.Certificate{Subject: pkix.Name{CommonName: "world"}, NotBefore: from, NotAfter: until, IsCA: true, BasicConstraintsValid: true}
	der, err := x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
	w.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
		leaf, issuer := &x509.Certificate{DNSNames: []string{strings.ToLower(hello.ServerName)}, NotBefore: from, NotAfter: until}, ca
		if hello.ServerName == "untrusted.test" {
			issuer = leaf
		}
		der, err := x509.CreateCertificate(rand.Reader, leaf, issuer, key.Public(), key)
		return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
	}, err
}

// Credential returns the credential that a request carries, if any.
func Credential(r *http.Request) string {
	if _, password, ok := r.BasicAuth(); ok {
		return password
	}
	return strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ") + r.Header.Get("X-Api-Key") + r.URL.Query().Get("key")
}

// ServeHTTP records the request and its credential, and then serves it.
func (w *World) ServeHTTP(out http.ResponseWriter, r *http.Request) {
	scheme := "http"
	if r.TLS != nil {
		scheme = "https"
	}
	w.Note("%s", strings.TrimSpace(fmt.Sprintf("%s %s://%s%s %.60s", r.Method, scheme, r.Host, r.URL.Path, Credential(r))))
	w.Mux.ServeHTTP(out, r)
}

func (w *World) addHandlers() {
	handle := w.Mux.HandleFunc
	handle("/", func(out http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(out, "hello") })
	handle("/whoami", func(out http.ResponseWriter, r *http.Request) {
		host, _, _ := net.SplitHostPort(r.RemoteAddr)
		_, _ = fmt.Fprintln(out, host)
	})
	handle("/bytes/{count}", func(out http.ResponseWriter, r *http.Request) {
		left, _ := strconv.Atoi(r.PathValue("count"))
		out.Header().Set("Content-Length", strconv.Itoa(left))
		for block := make([]byte, 256<<10); left > 0; left -= len(block) {
			if _, err := out.Write(block[:min(left, len(block))]); err != nil {
				return
			}
		}
	})
	handle("/endless", func(out http.ResponseWriter, r *http.Request) {
		for ; r.Context().Err() == nil; time.Sleep(100 * time.Millisecond) {
			_, _ = fmt.Fprintln(out, "more")
			_ = http.NewResponseController(out).Flush()
		}
	})
	handle("/redirect", func(out http.ResponseWriter, r *http.Request) {
		http.Redirect(out, r, "https://other.test/landed?key="+Credential(r), http.StatusFound)
	})
	handle("/echo/{how}", func(out http.ResponseWriter, r *http.Request) {
		secret := Credential(r)
		switch r.PathValue("how") {
		case "header":
			out.Header().Set("Echo", "<"+secret+"> <"+r.Header.Get("Authorization")+">")
		case "gzip":
			out.Header().Set("Content-Encoding", "gzip")
			zipped := gzip.NewWriter(out)
			_, _ = fmt.Fprint(zipped, "<"+secret+">")
			_ = zipped.Close()
		case "split":
			_, _ = fmt.Fprint(out, "<"+secret[:len(secret)/2])
			_ = http.NewResponseController(out).Flush()
			time.Sleep(300 * time.Millisecond)
			_, _ = fmt.Fprint(out, secret[len(secret)/2:]+">")
		}
	})
}
