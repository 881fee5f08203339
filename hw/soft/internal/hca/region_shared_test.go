package hca_test

import (
	"math/bits"
	"testing"

	"pgregory.net/rapid"

	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

func TestStripeMaskMatchesStripeRanges(t *testing.T) {
	memory := make([]byte, 1<<22+1)
	rapid.Check(t, func(t *rapid.T) {
		size := max(1<<rapid.IntRange(0, 22).Draw(t, "log2 of size")+rapid.IntRange(-100, 1).Draw(t, "size delta"), 1)
		offset := rapid.IntRange(0, size-1).Draw(t, "offset")
		length := rapid.IntRange(1, size-offset).Draw(t, "length")
		stripeSize := 1
		for 64*stripeSize < size {
			stripeSize *= 2
		}
		var expected uint64
		for stripe := range 64 {
			if offset < (stripe+1)*stripeSize && stripe*stripeSize < offset+length {
				expected |= 1 << stripe
			}
		}
		span := hca.Span{Base: 0x7f0000001000, Mem: memory[:size]}
		if actual := span.StripeMask(span.Base+uint64(offset), uint32(length)); actual != expected {
			t.Fatalf("the mask is %#x, expected %#x", actual, expected)
		}
		// MarkPrivate passes whole pages, which can extend past the region.
		firstStripe := bits.TrailingZeros64(expected)
		if actual := span.StripeMask(span.Base+uint64(offset), uint32(length+4095)); actual&expected != expected || bits.TrailingZeros64(actual) != firstStripe {
			t.Fatalf("the mask of the extended range is %#x, expected it to start with %#x", actual, expected)
		}
	})
}
