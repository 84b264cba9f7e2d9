package tenant

import (
	"errors"
	"strings"
	"testing"

	"github.com/agentvm/agentvm/internal/api/backend"
)

func TestNamesAreMeasuredInCharacters(t *testing.T) {
	if err := checkName(strings.Repeat("箱", backend.MaxName)); err != nil {
		t.Error(err)
	}
	if err := checkName(strings.Repeat("a", backend.MaxName+1)); !errors.Is(err, backend.ErrInvalid) {
		t.Errorf("a name over the limit: %v", err)
	}
}
