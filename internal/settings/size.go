package settings

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
)

// Size is a number of bytes, written as Kubernetes or Docker would: 512Mi, 2GiB or 2g. Units are powers of 1024.
type Size int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Size) UnmarshalText(text []byte) error {
	spelled := strings.TrimSpace(string(text))
	if strings.HasSuffix(spelled, "i") {
		spelled += "B"
	}
	n, err := units.RAMInBytes(spelled)
	if err != nil || n <= 0 || n > 1<<60 {
		return fmt.Errorf("%q is not a size, such as 512Mi or 10Gi", text)
	}
	*s = Size(n)
	return nil
}

func (s Size) String() string {
	return strings.TrimSuffix(units.BytesSize(float64(s)), "B")
}
