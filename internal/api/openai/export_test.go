package openai

import "strings"

// Routes lists each method and path, as OpenAPI spells them.
func Routes() (routes []string) {
	for path, methods := range new(Server).routes() {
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
