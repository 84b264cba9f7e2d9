package driver

import (
	"math/rand/v2"
	"testing"
)

var unlimited = Shape{VCPUs: 2, Memory: 2 << 30}

func TestFit(t *testing.T) {
	for _, c := range []struct {
		cpus   int
		memory int64
		want   Shape
	}{
		{0, 0, unlimited},
		{1, 128 << 20, Shape{VCPUs: 1, Memory: 256 << 20}},
		{3, 256 << 20, Shape{VCPUs: 4, Memory: 512 << 20}},
		{100, 0, Shape{VCPUs: 32, Memory: 2 << 30}},
	} {
		if got, err := Fit(c.cpus, c.memory, unlimited); err != nil || got != c.want {
			t.Errorf("Fit(%d, %d) = %v, %v", c.cpus, c.memory, got, err)
		}
	}
	if _, err := Fit(0, 1<<62, unlimited); err == nil {
		t.Error("a limit beyond the largest VM was accepted")
	}
}

func TestFitGivesTheSmallestShapeThatHolds(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		cpus, memory := 1+random.IntN(32), 1+random.Int64N(1<<(20+random.IntN(20)))
		s, err := Fit(cpus, memory, unlimited)
		if err != nil || s.Holds(cpus, memory) != nil {
			t.Fatalf("%v does not hold %d CPUs and %d bytes: %v", s, cpus, memory, err)
		}
		if (Shape{VCPUs: s.VCPUs / 2, Memory: s.Memory}).Holds(cpus, memory) == nil || s.Memory > minMemory && (Shape{VCPUs: s.VCPUs, Memory: s.Memory / 2}).Holds(cpus, memory) == nil {
			t.Fatalf("%v is too large for %d CPUs and %d bytes", s, cpus, memory)
		}
	}
}

func TestOnlyADriverThatGrowsMemoryAllowsMoreThanTheShape(t *testing.T) {
	fixed, growing := Info{}, Info{GrowsMemory: true}
	if fixed.Allows(unlimited, 2, 1<<30) != nil || growing.Allows(unlimited, 2, 4<<30) != nil {
		t.Error("limits that the driver can apply were refused")
	}
	if fixed.Allows(unlimited, 2, 4<<30) == nil || growing.Allows(unlimited, 4, 1<<30) == nil {
		t.Error("limits that the driver cannot apply were allowed")
	}
}
