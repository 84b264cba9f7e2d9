// Package cri keeps what critest imports in go.mod. critest is a test binary, so no tool line can name it.
package cri

import (
	_ "sigs.k8s.io/cri-tools/pkg/benchmark"
	_ "sigs.k8s.io/cri-tools/pkg/validate"
)
