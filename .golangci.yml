version: "2"
run:
  build-tags: [e2e]
linters:
  default: standard
  enable: [bodyclose, copyloopvar, misspell, nolintlint, revive, unconvert]
  settings:
    misspell:
      ignore-rules: [neighbour]
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
