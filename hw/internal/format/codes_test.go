package format_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// The tests of packages mlx4 and mlx5 compare the code values and segment layouts with rdma-core's.

func TestEveryOpcodeByteRoundTripsOrIsUnknown(t *testing.T) {
	var known []hw.Opcode
	for code := range 256 {
		if op, ok := format.DecodeOpcode(uint8(code)); ok {
			assert.Equal(t, "the code of "+op.String(), format.EncodeOpcode(op), uint8(code))
			known = append(known, op)
		}
	}
	assert.Equal(t, "operations", len(known), int(hw.OpRecv))
}

func TestNoSyndromeDecodesAsSuccess(t *testing.T) {
	expected := slices.Repeat([]hw.Status{hw.GeneralError}, 256)
	for status := hw.Success + 1; status <= hw.GeneralError; status++ {
		assert.Equal(t, "round trip", format.DecodeSyndrome(format.EncodeSyndrome(status)), status)
		expected[format.EncodeSyndrome(status)] = status
	}
	for code, status := range expected {
		assert.Equal(t, fmt.Sprintf("syndrome %#x", code), format.DecodeSyndrome(uint8(code)), status)
	}
}
