package tartree

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// describe lists a tree, with the mode and the content or target of each entry.
func describe(t *testing.T, top string) string {
	var all []string
	must(t, filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.Readlink(path)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(path)
			content = string(data)
		}
		all = append(all, strings.TrimSpace(fmt.Sprint(".", path[len(top):], " ", info.Mode(), " ", content)))
		return nil
	}))
	return strings.Join(all, "\n")
}

func copyTree(t *testing.T, from, to string, o Options) error {
	var stream bytes.Buffer
	must(t, Pack(&stream, from))
	return Unpack(&stream, to, o)
}

func TestATreeIsCopied(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	from, to, old := t.TempDir(), t.TempDir()+"/new/copy", time.Unix(1e9, 0)
	must(t, os.Chmod(from, 0o750), os.MkdirAll(from+"/a/empty", 0o755), os.WriteFile(from+"/a/not\xffutf8", []byte("one"), 0o600),
		os.WriteFile(from+"/b", []byte("two"), 0o755), os.Chmod(from+"/b", 0o755|fs.ModeSetuid), os.Chtimes(from+"/b", old, old),
		os.Symlink("../b", from+"/a/inner"), os.Symlink("/elsewhere", from+"/outer"), syscall.Mkfifo(from+"/fifo", 0o644))
	want := ". drwxr-x---\n./a drwxr-xr-x\n./a/empty drwxr-xr-x\n./a/inner Lrwxrwxrwx ../b\n./a/not\xffutf8 -rw------- one\n./b -rwxr-xr-x two"
	must(t, copyTree(t, from, to, Options{Limit: 1 << 20}))
	if got := describe(t, to); got != want {
		t.Errorf("the copy is\n%s\nwant\n%s", got, want)
	}
	if info, err := os.Stat(to + "/b"); err != nil || !info.ModTime().Equal(old) {
		t.Errorf("the file's time is lost: %v, %v", info, err)
	}

	must(t, os.WriteFile(to+"/b", []byte("stale"), 0), os.WriteFile(to+"/kept", []byte("three"), 0o644))
	must(t, copyTree(t, from, to, Options{Limit: 1 << 20, TrustLinks: true}))
	if got, want := describe(t, to), want+"\n./kept -rw-r--r-- three\n./outer Lrwxrwxrwx /elsewhere"; got != want {
		t.Errorf("the merged copy is\n%s\nwant\n%s", got, want)
	}

	must(t, copyTree(t, from+"/a/inner", to+"/single", Options{Limit: 1 << 20}))
	if got := describe(t, to+"/single"); got != ". -rwxr-xr-x two" {
		t.Errorf("the copy of a link to a file is %s", got)
	}
}

func dir(name string) tar.Header { return tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755} }

func file(name string) tar.Header {
	return tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: 4}
}

func link(name, target string) tar.Header {
	return tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target}
}

func archiveOf(t *testing.T, entries ...tar.Header) *bytes.Buffer {
	var stream bytes.Buffer
	w := tar.NewWriter(&stream)
	for _, h := range entries {
		must(t, w.WriteHeader(&h))
		_, err := w.Write(bytes.Repeat([]byte("x"), int(h.Size)))
		must(t, err)
	}
	must(t, w.Close())
	return &stream
}

func TestABadArchiveTouchesNothingOutside(t *testing.T) {
	top := t.TempDir()
	outside, to := top+"/outside", top+"/copy"
	must(t, os.Mkdir(outside, 0o755), os.WriteFile(outside+"/file", []byte("mine"), 0o644))
	before, root := describe(t, outside), dir(".")
	for name, c := range map[string]struct {
		entries  []tar.Header
		accepted bool
	}{
		"nothing":                  {},
		"no top entry":             {entries: []tar.Header{file("a")}},
		"a link as the top":        {entries: []tar.Header{link(".", outside)}},
		"a parent's name":          {entries: []tar.Header{root, file("../outside/file")}},
		"an absolute name":         {entries: []tar.Header{root, file(outside + "/file")}},
		"through a new link":       {entries: []tar.Header{root, link("a", "../outside"), file("a/file")}},
		"through an old link":      {entries: []tar.Header{root, file("old-dir/file")}},
		"a directory over a link":  {entries: []tar.Header{root, dir("old-dir"), file("old-dir/file")}},
		"a link over a directory":  {entries: []tar.Header{root, dir("a"), link("a", "."), link("a/b", "../outside")}},
		"a link below a link":      {entries: []tar.Header{root, link("a", "."), link("a/b", "../outside")}},
		"a hard link":              {entries: []tar.Header{root, {Typeflag: tar.TypeLink, Name: "a", Linkname: outside + "/file"}}},
		"a device":                 {entries: []tar.Header{root, {Typeflag: tar.TypeChar, Name: "a", Devmajor: 1, Devminor: 3}}},
		"a file over the top":      {entries: []tar.Header{root, file(".")}},
		"a file over an old link":  {[]tar.Header{root, file("old-file"), file("old-hard")}, true},
		"links that lead out":      {[]tar.Header{root, link("a", outside), link("b", "../outside"), link("c", "..")}, true},
		"a link that climbs later": {[]tar.Header{root, link("a", "."), link("b", "a/../outside")}, true},
	} {
		must(t, os.RemoveAll(to), os.Mkdir(to, 0o755), os.Symlink(outside, to+"/old-dir"), os.Symlink(outside+"/file", to+"/old-file"),
			os.Link(outside+"/file", to+"/old-hard"))
		if err := Unpack(archiveOf(t, c.entries...), to, Options{Limit: 1 << 20}); (err == nil) != c.accepted {
			t.Errorf("%s: the error is %v", name, err)
		}
		if after := describe(t, outside); after != before {
			t.Fatalf("%s: the outside has become\n%s", name, after)
		}
		for _, made := range []string{"a", "b", "c", "a/b"} {
			if target, err := filepath.EvalSymlinks(to + "/" + made); err == nil && !strings.HasPrefix(target, to) {
				t.Errorf("%s: %s leads to %s", name, made, target)
			}
		}
	}

	must(t, os.Symlink(outside, top+"/planted"))
	if err := Unpack(archiveOf(t, root, file("file")), top+"/planted", Options{Limit: 1 << 20}); err == nil || describe(t, outside) != before {
		t.Errorf("a destination that is a link was followed: %v", err)
	}
}

func TestTheLimitCountsBytesAndEntries(t *testing.T) {
	large := file("large")
	large.Size = 3 * entryCost
	for name, entries := range map[string][]tar.Header{
		"a large file": {dir("."), large},
		"many entries": {dir("."), dir("a"), dir("b"), link("c", "a"), link("d", "/left-out")},
	} {
		to := t.TempDir()
		if err := Unpack(archiveOf(t, entries...), to, Options{Limit: 4 * entryCost}); !errors.Is(err, ErrTooLarge) {
			t.Errorf("%s: the error is %v", name, err)
		}
		if _, err := os.Stat(to + "/large"); err == nil {
			t.Errorf("%s was written", name)
		}
	}
}

func TestACutArchiveKeepsTheOldFile(t *testing.T) {
	to := t.TempDir()
	must(t, os.WriteFile(to+"/a", []byte("old"), 0o644))
	before, stream := describe(t, to), archiveOf(t, file("."))
	stream.Truncate(512 + 2)
	if err := Unpack(stream, to+"/a", Options{Limit: 1 << 20}); err == nil || describe(t, to) != before {
		t.Errorf("the error is %v, and the directory holds\n%s", err, describe(t, to))
	}
}
