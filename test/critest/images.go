package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
)

// standIn replaces one of critest's images. It consists of the shared base layer and a layer with these files.
type standIn struct {
	user    string
	command []string
	files   map[string]string
}

// standInFor returns the stand-in for an image, given the last element of the repository name and the tag.
func standInFor(name, tag string) (s standIn, known bool) {
	s = standIn{command: []string{"sh"}}
	// The identity file gives each image a distinct ID, because critest removes images by ID.
	identity := name + ":" + tag
	switch name {
	case "busybox", "pause", "test-image-1", "test-image-2", "test-image-3", "test-image-latest", "test-image-tag":
	case "test-image-tags":
		identity = name
	case "test-image-user-uid":
		s.user = "1002"
	case "test-image-user-username":
		s.user = "www-data"
	case "test-image-user-uid-group":
		s.user = "1003:1004"
	case "test-image-user-username-group":
		s.user = "www-data:1004"
	case "test-image-predefined-group":
		s.user = "1000"
		s.files = map[string]string{
			"etc/passwd": "root:x:0:0::/root:/bin/sh\ndefault-user:x:1000:1000::/home:/bin/sh\n",
			"etc/group":  "root:x:0:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n",
		}
	case "nonewprivs":
		s.command = []string{"nonewprivs"}
	case "nginx", "httpd":
		s = webServer(name, 80)
	case "hostnet-nginx-" + runtime.GOARCH:
		s = webServer("nginx", 12003)
	default:
		return s, false
	}
	if s.files == nil {
		s.files = map[string]string{}
	}
	s.files["identity"] = identity
	return s, true
}

// webServer imitates what critest checks in nginx and httpd: the name in the log and the process list, a PID file, and nginx's
// process title.
func webServer(name string, port int) standIn {
	return standIn{command: []string{"/sbin/" + name, "master process"}, files: map[string]string{
		"www/index.html": name + "\n",
		"sbin/" + name: fmt.Sprintf(`#!/bin/sh
trap exit TERM
echo $$ >/var/run/%[1]s.pid
echo starting %[1]s
/bin/httpd -f -p %[2]d -h /www &
wait
`, name, port),
	}}
}

func (s standIn) layer() ([]byte, error) {
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, name := range slices.Sorted(maps.Keys(s.files)) {
		headerErr := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(s.files[name]))})
		if _, err := archive.Write([]byte(s.files[name])); headerErr != nil || err != nil {
			return nil, errors.Join(headerErr, err)
		}
	}
	err := archive.Close()
	return layer.Bytes(), err
}
