package gateway

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"encoding/pem"
	"errors"
	"runtime/debug"
	"slices"
	"strconv"
	"time"

	"software.sslmate.com/src/go-pkcs12"

	"github.com/agentvm/agentvm/cni-plugin/protocol"
	"github.com/agentvm/agentvm/internal/sys/rpc"
)

// authority is a CA that only one sandbox and its clones trust.
type authority struct {
	certificate  *x509.Certificate
	key, leafKey *ecdsa.PrivateKey
}

func newAuthority() (*authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	leafKey, leafErr := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err := errors.Join(err, leafErr); err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"agentvm"}, CommonName: "agentvm sandbox CA " + rand.Text()[:8]},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(10, 0, 0),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	certificate, err := x509.ParseCertificate(der)
	return &authority{certificate, key, leafKey}, err
}

// issue creates a certificate for one connection. Signing is cheap enough to need no cache.
func (a *authority) issue(name string) (*tls.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"agentvm"}}, DNSNames: []string{name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(0, 0, 30),
		BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, a.certificate, a.leafKey.Public(), a.key)
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}, err
}

// trust creates the CA if there is none yet, and returns stores that contain it and the given roots.
func (g *gateway) trust(roots []byte) (stores protocol.TrustStores, err error) {
	a, err := newAuthority()
	if err != nil {
		return stores, err
	}
	g.authority.CompareAndSwap(nil, a)
	a = g.authority.Load()
	stores.CA = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.certificate.Raw})
	stores.Bundle = slices.Concat(stores.CA, roots)
	var entries []pkcs12.TrustStoreEntry
	for block, rest := pem.Decode(stores.Bundle); block != nil; block, rest = pem.Decode(rest) {
		if certificate, err := x509.ParseCertificate(block.Bytes); err == nil {
			entries = append(entries, pkcs12.TrustStoreEntry{Cert: certificate, FriendlyName: "root-" + strconv.Itoa(len(entries))})
		}
	}
	if stores.PKCS12, err = pkcs12.Passwordless.EncodeTrustStoreEntries(entries, ""); err != nil {
		return stores, err
	}
	// Parsing the roots leaves megabytes of garbage, which an idle gateway would keep for minutes.
	time.AfterFunc(time.Second/2, debug.FreeOSMemory)
	stores.Chromium, err = json.Marshal(map[string][][]byte{"CACertificates": {a.certificate.Raw}})
	return stores, err
}

func (g *gateway) exportAuthority(rpc.Nothing) ([]byte, error) {
	a := g.authority.Load()
	if a == nil {
		return nil, errors.New("there is no CA yet")
	}
	key, err := x509.MarshalPKCS8PrivateKey(a.key)
	return slices.Concat(
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.certificate.Raw}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}),
	), err
}

func (g *gateway) importAuthority(saved []byte) (none rpc.Nothing, err error) {
	pair, err := tls.X509KeyPair(saved, saved)
	if err != nil {
		return none, err
	}
	key, ok := pair.PrivateKey.(*ecdsa.PrivateKey)
	if !ok {
		return none, errors.New("its key is of another kind")
	}
	leafKey, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err == nil {
		g.authority.Store(&authority{pair.Leaf, key, leafKey})
	}
	return none, err
}
