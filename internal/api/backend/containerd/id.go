package containerd

import (
	"crypto/rand"
	"encoding/hex"
	"strings"
)

// idKind is the format of an ID: a prefix, followed by some random bytes in hex.
type idKind struct {
	prefix string
	bytes  int
}

var sandboxID, commandID, execID = idKind{"cntr_", 16}, idKind{"cmd_", 12}, idKind{"exec-", 8}

func (k idKind) new() string {
	random := make([]byte, k.bytes)
	rand.Read(random)
	return k.prefix + hex.EncodeToString(random)
}

func (k idKind) matches(id string) bool {
	digits, ok := strings.CutPrefix(id, k.prefix)
	return ok && len(digits) == 2*k.bytes && strings.Trim(digits, "0123456789abcdef") == ""
}
