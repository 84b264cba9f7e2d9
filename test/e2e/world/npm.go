//go:build e2e

package world

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha512"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
)

// NPM is a plain HTTP registry that serves version 1.0.0 of one single-file package.
type NPM struct{ Name, Source string }

func (n NPM) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	archive, path := n.archive(), fmt.Sprintf("/%s/-/%[1]s-1.0.0.tgz", n.Name)
	switch r.URL.Path {
	case path:
		_, _ = w.Write(archive)
	case "/" + n.Name:
		sum := sha512.Sum512(archive)
		dist := object{"tarball": "http://" + r.Host + path, "integrity": "sha512-" + base64.StdEncoding.EncodeToString(sum[:])}
		_ = json.NewEncoder(w).Encode(object{
			"name": n.Name, "dist-tags": object{"latest": "1.0.0"},
			"versions": object{"1.0.0": object{"name": n.Name, "version": "1.0.0", "dist": dist}},
		})
	default:
		http.NotFound(w, r)
	}
}

func (n NPM) archive() []byte {
	var archive bytes.Buffer
	zipped := gzip.NewWriter(&archive)
	files := tar.NewWriter(zipped)
	for _, file := range [][2]string{{"package.json", fmt.Sprintf(`{"name":%q,"version":"1.0.0"}`, n.Name)}, {"index.js", n.Source}} {
		_ = files.WriteHeader(&tar.Header{Name: "package/" + file[0], Mode: 0o644, Size: int64(len(file[1]))})
		_, _ = files.Write([]byte(file[1]))
	}
	_, _ = files.Close(), zipped.Close()
	return archive.Bytes()
}
