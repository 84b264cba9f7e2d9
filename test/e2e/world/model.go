//go:build e2e

package world

import (
	"encoding/json"
	"fmt"
	"net/http"
)

// Model is a scripted Responses API. It asks Codex to run one command, and then repeats the command's output.
type Model struct{ Key, Command string }

type object = map[string]any

func (m Model) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if Credential(r) != m.Key {
		http.Error(w, `{"error":{"code":"invalid_api_key"}}`, http.StatusUnauthorized)
		return
	}
	var request struct {
		Input []struct{ Type, Output string }
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil || len(request.Input) == 0 {
		http.Error(w, fmt.Sprint("no input: ", err), http.StatusBadRequest)
		return
	}
	arguments, _ := json.Marshal(object{"cmd": m.Command})
	item := object{"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": string(arguments)}
	if last := request.Input[len(request.Input)-1]; last.Type == "function_call_output" {
		item = object{"type": "message", "role": "assistant", "content": []object{{"type": "output_text", "text": last.Output}}}
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for _, event := range []object{
		{"type": "response.created", "response": object{"id": "resp_1"}},
		{"type": "response.output_item.done", "item": item},
		{"type": "response.completed", "response": object{"id": "resp_1"}},
	} {
		data, _ := json.Marshal(event)
		_, _ = fmt.Fprintf(w, "event: %s\ndata: %s\n\n", event["type"], data)
	}
}
