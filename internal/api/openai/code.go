package openai

import (
	"cmp"
	"crypto/rand"
	"encoding/base64"
	"strings"

	"github.com/agentvm/agentvm/internal/api/backend"
	"github.com/agentvm/agentvm/internal/api/transcript"
)

type codeOutput struct {
	Type string `json:"type"`
	Logs string `json:"logs,omitempty"`
	URL  string `json:"url,omitempty"`
}

type codeError struct {
	Name      string   `json:"name"`
	Value     string   `json:"value"`
	Traceback []string `json:"traceback"`
}

// codeObject is OpenAI's code_interpreter_call. The fields from Outcome on are our extensions, which give each output separately.
type codeObject struct {
	ID          string       `json:"id"`
	Type        string       `json:"type"`
	ContainerID string       `json:"container_id"`
	Code        string       `json:"code"`
	Status      string       `json:"status"`
	Outputs     []codeOutput `json:"outputs"`

	Outcome   string       `json:"outcome"`
	Stdout    string       `json:"stdout"`
	Stderr    string       `json:"stderr"`
	Result    *string      `json:"result"`
	Error     *codeError   `json:"error"`
	Files     []fileObject `json:"files"`
	Truncated bool         `json:"truncated"`
	Restarted bool         `json:"restarted"`
}

func codeOf(container, code string, r backend.CodeResult) codeObject {
	o := codeObject{
		ID: "ci_" + strings.ToLower(rand.Text()), Type: "code_interpreter_call", ContainerID: container, Code: code,
		Status: "incomplete", Outputs: []codeOutput{}, Outcome: string(r.Outcome), Stdout: r.Stdout, Stderr: r.Stderr,
		Files: filesOf(container, r.Files), Truncated: r.Truncated, Restarted: r.Restarted,
	}
	if r.Outcome == backend.Completed || r.Outcome == backend.Failed {
		o.Status = string(r.Outcome)
	}
	if r.Value != "" {
		o.Result = &r.Value
	}
	if r.Error != nil {
		o.Error = &codeError{r.Error.Name, r.Error.Value, append([]string{}, r.Error.Traceback...)}
	}
	if logs := transcript.Code(r); logs != "" {
		o.Outputs = append(o.Outputs, codeOutput{Type: "logs", Logs: logs})
	}
	for _, png := range r.Images {
		o.Outputs = append(o.Outputs, codeOutput{Type: "image", URL: "data:image/png;base64," + base64.StdEncoding.EncodeToString(png)})
	}
	return o
}

func runCode(c call) (any, error) {
	var body struct {
		Code           *string  `json:"code"`
		TimeoutSeconds *float64 `json:"timeout_seconds"`
	}
	if err := cmp.Or(c.decode(&body), refuseRetry(c)); err != nil {
		return nil, err
	}
	if body.Code == nil {
		return nil, invalid("code", "is required")
	}
	result, err := c.account.RunCode(c.r.Context(), c.container(), *body.Code, body.TimeoutSeconds)
	result.Restarted = result.Restarted || c.restarted()
	return codeOf(c.container(), *body.Code, result), err
}

func interrupt(c call, _ struct{}) (any, error) {
	if err := c.account.Interrupt(c.r.Context(), c.container()); err != nil {
		return nil, err
	}
	return getContainer(c)
}
