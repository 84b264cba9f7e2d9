package install

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/pelletier/go-toml/v2"
)

// The owners of the files that are edited.
const (
	forAgentvm    = "agentvm"
	forContainerd = "containerd"
	forDocker     = "Docker"
	forK3s        = "k3s"
	forRKE2       = "RKE2"
)

const (
	byteOrderMark = "\ufeff"
	blockBegin    = "# BEGIN agentvm: `agentvm install` wrote these lines, and `agentvm uninstall` removes them."
	blockEnd      = "# END agentvm"
)

// edit is the receipt's record of a file that has been changed.
type edit struct {
	Owner string `json:"owner"`
	// Main is the file that the owner starts from, which may import or be made from the one that was changed.
	Main string `json:"main"`
	// Backup has what the file held before. It is empty if there was no file.
	Backup string `json:"backup,omitempty"`
	// Written is the checksum of what was put in its place.
	Written string `json:"written"`
}

// document is a text file, whose byte order mark and line ends are kept.
type document struct {
	path, mark, text string
	exists           bool
}

func (p *plan) open(path string) (document, error) {
	content, err := p.read(path)
	if strings.HasPrefix(content, "\xff\xfe") || strings.HasPrefix(content, "\xfe\xff") {
		err = fmt.Errorf("%s is UTF-16: save it as UTF-8", path)
	}
	text := strings.TrimPrefix(content, byteOrderMark)
	return document{path: path, mark: content[:len(content)-len(text)], text: text, exists: p.exists(path)}, err
}

// lines gives text the document's line ends.
func (d document) lines(text string) string {
	if strings.Contains(d.text, "\r\n") {
		return strings.ReplaceAll(text, "\n", "\r\n")
	}
	return text
}

func (d document) block(body string) string {
	return d.lines(blockBegin + "\n" + body + blockEnd + "\n")
}

// appendBlock always adds one line end before the block, which dropBlock takes away again.
func (d document) appendBlock(text, body string) string {
	if text != "" {
		text += d.lines("\n")
	}
	return text + d.block(body)
}

// cutBlock splits the text around our lines. If there are none, all of it is before.
func (d document) cutBlock() (before, body, after string, err error) {
	marker, _, _ := strings.Cut(blockBegin, ":")
	before, rest, begins := strings.Cut(d.text, marker+":")
	_, rest, _ = strings.Cut(rest, "\n")
	body, rest, ends := strings.Cut(rest, blockEnd)
	if begins && !ends {
		return "", "", "", fmt.Errorf("%s has the line %q without %q: put that back, or remove agentvm's lines", d.path, marker, blockEnd)
	}
	_, after, _ = strings.Cut(rest, "\n")
	if begins {
		before = strings.TrimRight(before, " \t")
	}
	return before, body, after, nil
}

// dropBlock undoes appendBlock.
func (d document) dropBlock() (string, error) {
	before, body, after, err := d.cutBlock()
	if newline := d.lines("\n"); body != "" && (after == "" || strings.HasSuffix(before, newline+newline)) {
		before = strings.TrimSuffix(before, newline)
	}
	return before + after, err
}

// table is decoded TOML.
type table = map[string]any

func parseTOML(path, text string) (table, error) {
	t := table{}
	err := toml.Unmarshal([]byte(text), &t)
	if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := syntax.Position()
		path = fmt.Sprintf("%s, line %d", path, line)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %s", path, strings.TrimPrefix(err.Error(), "toml: "))
	}
	return t, nil
}

// dig returns the table at a path, or nil.
func dig(t table, path ...string) table {
	for _, key := range path {
		t, _ = t[key].(table)
	}
	return t
}

// backupPath is beside the main file, where no pattern that imports a whole directory finds it.
func (p *plan) backupPath(path, main string) string {
	stem := filepath.Join(filepath.Dir(main), filepath.Base(path)) + ".agentvm-" + time.Now().UTC().Format("20060102T150405Z")
	for n, name := 2, stem+".bak"; ; n, name = n+1, fmt.Sprintf("%s-%d.bak", stem, n) {
		if _, err := os.Lstat(p.inside(name)); err != nil {
			return name
		}
	}
}

// edit plans to give a document a new text, and keeps a copy of what someone else wrote there.
func (p *plan) edit(owner, main string, d document, text, purpose string) {
	if text == d.text {
		return
	}
	e, known := p.receipt.Edits[d.path]
	backup := ""
	if !known || e.Written != checksum([]byte(d.mark+d.text)) {
		if d.exists {
			backup = p.backupPath(d.path, main)
		}
		e = edit{Owner: owner, Main: main, Backup: backup}
	}
	e.Written = checksum([]byte(d.mark + text))
	p.receipt.Edits[d.path] = e
	p.rewrite(d, text, backup, purpose+" in "+d.path)
}

func (p *plan) rewrite(d document, text, backup, words string) {
	if backup != "" {
		words += ", with a backup in " + backup
	}
	p.add(words, func() error {
		mode := fs.FileMode(0o644)
		if info, err := os.Stat(p.at(d.path)); err == nil {
			mode = info.Mode()
		}
		if now, err := p.open(d.path); err != nil || now != d {
			return errors.Join(fmt.Errorf("%s has changed since it was read", d.path), err)
		}
		if backup != "" {
			// It may hold a registry's password, and the owner of the original may not be root.
			if err := p.write(p.inside(backup), []byte(d.mark+d.text), mode&0o700); err != nil {
				return err
			}
		}
		return p.write(p.at(d.path), []byte(d.mark+text), mode)
	})
}
