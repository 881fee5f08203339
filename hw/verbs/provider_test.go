//go:build verbs && cgo

package verbs

import (
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// These tests cover requirements of adapters that Soft-RoCE does not have.

func TestSingleThreadedMLX5IsRejected(t *testing.T) {
	t.Setenv("MLX5_SINGLE_THREADED", "1")
	assert.Error(t, checkLocking("mlx5_core"), hw.ErrInvalid, "unset MLX5_SINGLE_THREADED")
	assert.OK(t, checkLocking("mlx4_core"))
	t.Setenv("MLX5_SINGLE_THREADED", "0")
	assert.OK(t, checkLocking("mlx5_core"))
}

func TestApplyPortRequirements(t *testing.T) {
	roce := &ibv.Port{LinkLayer: hw.Ethernet}
	virtual := &ibv.Port{LinkLayer: hw.InfiniBand, GRHRequired: true}
	assert.Equal(t, "with no hop limit", applyPortRequirements(hw.Path{Global: true}, roce), hw.Path{Global: true, HopLimit: 64})
	assert.Equal(t, "with a hop limit", applyPortRequirements(hw.Path{Global: true, HopLimit: 1}, roce), hw.Path{Global: true, HopLimit: 1})
	assert.Equal(t, "on a virtual function", applyPortRequirements(hw.Path{DLID: 5}, virtual), hw.Path{DLID: 5, Global: true})
}

func TestRXERetryLimitPreservesBudget(t *testing.T) {
	for given, expected := range map[hw.QPAttr]hw.QPAttr{
		{Timeout: 7 * time.Second, Retries: 7}: {Timeout: 8 * time.Second, Retries: 6},
		{Timeout: 1, Retries: 7}:               {Timeout: 2, Retries: 6},
		{Timeout: 0, Retries: 7}:               {Timeout: 0, Retries: 6},
		{Timeout: time.Second, Retries: 6}:     {Timeout: time.Second, Retries: 6},
	} {
		assert.Equal(t, "attributes", limitRetriesForRXE(given), expected)
	}
}
