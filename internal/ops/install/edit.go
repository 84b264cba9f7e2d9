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

// The programs whose configuration files an install edits.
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
	// Main is the configuration file that the owner loads. It may import the edited file, or be generated from it.
	Main string `json:"main"`
	// Backup is the path of a copy of the original file. It is empty if the file did not exist.
	Backup string `json:"backup,omitempty"`
	// Written is the checksum of the edited file.
	Written string `json:"written"`
}

// document is a text file. Edits preserve its byte order mark and line endings.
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

// lines converts text to the document's line endings.
func (d document) lines(text string) string {
	if strings.Contains(d.text, "\r\n") {
		return strings.ReplaceAll(text, "\n", "\r\n")
	}
	return text
}

func (d document) block(body string) string {
	return d.lines(blockBegin + "\n" + body + blockEnd + "\n")
}

// appendBlock appends an agentvm block to text. It always adds one newline before the block, which dropBlock removes again.
func (d document) appendBlock(text, body string) string {
	if text != "" {
		text += d.lines("\n")
	}
	return text + d.block(body)
}

// cutBlock splits the text around the agentvm block. If there is no block, before holds the whole text.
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

// backupPath returns an unused name beside the main file, where a pattern that imports a whole directory will not match it.
func (p *plan) backupPath(path, main string) string {
	stem := filepath.Join(filepath.Dir(main), filepath.Base(path)) + ".agentvm-" + time.Now().UTC().Format("20060102T150405Z")
	for n, name := 2, stem+".bak"; ; n, name = n+1, fmt.Sprintf("%s-%d.bak", stem, n) {
		if _, err := os.Lstat(p.resolveParent(name)); err != nil {
			return name
		}
	}
}

// edit plans to replace a document's text. It makes a backup unless the file is exactly as an earlier install left it.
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

func (p *plan) rewrite(d document, text, backup, description string) {
	if backup != "" {
		description += ", with a backup in " + backup
	}
	p.add(description, func() error {
		mode := fs.FileMode(0o644)
		if info, err := os.Stat(p.resolve(d.path)); err == nil {
			mode = info.Mode()
		}
		if now, err := p.open(d.path); err != nil || now != d {
			return errors.Join(fmt.Errorf("%s has changed since it was read", d.path), err)
		}
		if backup != "" {
			// The backup is private, because the file may contain a registry password and may have been readable only by another user.
			if err := p.write(p.resolveParent(backup), []byte(d.mark+d.text), mode&0o700); err != nil {
				return err
			}
		}
		return p.write(p.resolve(d.path), []byte(d.mark+text), mode)
	})
}
