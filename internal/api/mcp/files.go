package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/tenant"
	"github.com/agentvm/agentvm/internal/api/transcript"
)

type readArguments struct {
	Path string `json:"path" jsonschema:"An absolute path below /mnt/data, or a path relative to /mnt/data"`
	target
}

type writeArguments struct {
	Path    string `json:"path" jsonschema:"An absolute path below /mnt/data, or a path relative to /mnt/data"`
	Content string `json:"content"`
	Base64  bool   `json:"base64,omitempty" jsonschema:"Set this if the content is base64, as a binary file needs"`
	target
}

type listArguments struct {
	Path string `json:"path,omitempty" jsonschema:"A directory below /mnt/data; the default is /mnt/data itself"`
	target
}

var readOnly = &sdk.ToolAnnotations{ReadOnlyHint: true}

func (t tools) addFiles(server *sdk.Server) {
	addInSandbox(t, server, &sdk.Tool{
		Name: "read_file", Annotations: readOnly,
		Description: fmt.Sprintf("Read a file of up to %s in /mnt/data. A PNG, JPEG, GIF or WebP file is returned as an image.", t.account.Gate.Settings.Limits.Output),
	}, t.readFile)
	addInSandbox(t, server, &sdk.Tool{
		Name: "write_file", Description: "Create or replace a file in /mnt/data. Missing parent directories are created.",
	}, t.writeFile)
	addInSandbox(t, server, &sdk.Tool{
		Name: "list_files", Annotations: readOnly,
		Description: "List the files at any depth in /mnt/data, with their sizes. Hidden directories are left out.",
	}, func(ctx context.Context, id string, in listArguments) (reply, error) {
		files, truncated, err := t.account.ListFiles(ctx, id, in.Path)
		return reply{text: cmp.Or(transcript.Join(t.listing(files), note(truncated, "There are more files.")), "[No files.]")}, err
	})
}

// listing returns one line for each file, up to the output limit.
func (t tools) listing(files []backend.File) string {
	slices.SortFunc(files, func(a, b backend.File) int { return cmp.Compare(a.Path, b.Path) })
	var text strings.Builder
	for i, file := range files {
		line := fmt.Sprintf("%s (%d bytes)\n", file.Path, file.Size)
		if text.Len()+len(line) > int(t.account.Gate.Settings.Limits.Output) {
			return fmt.Sprintf("%sand %d more", &text, len(files)-i)
		}
		text.WriteString(line)
	}
	return strings.TrimSuffix(text.String(), "\n")
}

func (t tools) readFile(ctx context.Context, id string, in readArguments) (r reply, err error) {
	err = t.account.ReadFile(ctx, id, in.Path, func(file backend.File, content io.Reader) error {
		if limit := t.account.Gate.Settings.Limits.Output; file.Size > int64(limit) {
			return fmt.Errorf("%w: %s has %d bytes, and the limit is %d; read a part with run_command", tenant.ErrTooLarge, file.Path, file.Size, int64(limit))
		}
		data, err := io.ReadAll(content)
		r = fileReply(file, data)
		return err
	})
	return r, err
}

func fileReply(file backend.File, data []byte) reply {
	if utf8.Valid(data) && !bytes.Contains(data, []byte{0}) {
		return reply{text: cmp.Or(string(data), "[The file is empty.]")}
	}
	mediaType := http.DetectContentType(data)
	var content sdk.Content = &sdk.ImageContent{MIMEType: mediaType, Data: data}
	if !slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, mediaType) {
		uri := url.URL{Scheme: "sandbox", Path: file.Path}
		content = &sdk.EmbeddedResource{Resource: &sdk.ResourceContents{URI: uri.String(), MIMEType: "application/octet-stream", Blob: data}}
	}
	return reply{text: fmt.Sprintf("[%s has %d bytes, and is not UTF-8 text.]", file.Path, file.Size), media: []sdk.Content{content}}
}

func (t tools) writeFile(ctx context.Context, id string, in writeArguments) (_ reply, err error) {
	data := []byte(in.Content)
	if in.Base64 {
		if data, err = base64.StdEncoding.DecodeString(in.Content); err != nil {
			return reply{}, backend.Invalid("content is not base64: %v", err)
		}
	}
	file, err := t.account.WriteFile(ctx, id, in.Path, bytes.NewReader(data))
	return reply{text: fmt.Sprintf("Wrote %s (%d bytes).", file.Path, file.Size)}, err
}
