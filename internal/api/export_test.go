package api

import (
	"strings"

	"github.com/agentvm/agentvm/internal/api/openai"
)

// Routes lists each method and path, as OpenAPI spells them.
func Routes() (routes []string) {
	for path, methods := range (&Server{openai: new(openai.Dialect)}).routes() {
		for method := range methods {
			if method == "" {
				method = "GET HEAD POST PUT PATCH DELETE OPTIONS"
			}
			for method := range strings.FieldsSeq(method) {
				routes = append(routes, method+" "+strings.ReplaceAll(path, "...", ""))
			}
		}
	}
	return routes
}
