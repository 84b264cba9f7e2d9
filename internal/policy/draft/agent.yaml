# {{.Title}}, written by `agentvm policy init {{.Name}}`.
version: 1
allow:
  - github.com:443
  - api.github.com:443
  - codeload.github.com:443
  - "*.githubusercontent.com:443"
{{- range .Registries}}
  - {{printf "%q" .Destination}}  # from {{.Tool}}
{{- end}}
  # A registry on a private address also needs an address rule, such as 10.20.0.5:443.

# Each is used once its file exists: `agentvm secret set anthropic`, and so on.
credentials:
  - env: ANTHROPIC_API_KEY
    file: {{secret "anthropic"}}
    hosts: [api.anthropic.com]
    paths: [/v1/messages*, /v1/models*]
    optional: true
  - env: OPENAI_API_KEY
    file: {{secret "openai"}}
    hosts: [api.openai.com]
    paths: [/v1/responses*, /v1/chat/*, /v1/embeddings, /v1/models*]
    optional: true
  # gh reads this variable, and `gh auth setup-git` makes git use it. Give the token only the repositories and rights
  # that the agent needs.
  - env: GITHUB_TOKEN
    file: {{secret "github"}}
    hosts: [github.com, api.github.com{{if .Writes}}, uploads.github.com{{end}}]
    optional: true

protect: [git]
limits: {new_connections: 200/s}
