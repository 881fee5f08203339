package bench

import (
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/bench/hlog"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// planFor returns the plan for a fake device without UC.
func planFor(p Params) (*plan, error) {
	if err := p.validate(); err != nil {
		return nil, err
	}
	limits := hw.Limits{QueueDepth: 1 << 14, CQDepth: 1 << 22, MaxInlineData: 256, MaxMessageSize: 1 << 30}
	return newPlan(p, hw.DeviceInfo{Name: "test", Caps: hw.CapUD | hw.CapAtomic, Limits: limits}, 2048)
}

func TestInvalidParamsReportCause(t *testing.T) {
	for expected, p := range map[string]Params{
		"unknown test":         {Test: "send"},
		"unknown API":          {Test: SendBW, API: "fast"},
		"no read operation":    {Test: ReadBW, Type: hw.UC},
		"no write operation":   {Test: WriteLat, Type: hw.UD},
		"lacks the capability": {Test: SendBW, Type: hw.UC},
		"does not fit the MTU": {Test: SendBW, Type: hw.UD, Size: 2049},
		"above the port's":     {Test: SendBW, MTU: 4096},
		"expected 256, 512":    {Test: SendBW, MTU: 1500},
		"or a duration":        {Test: SendBW, Iterations: 1, Duration: 1},
		"all sizes, not both":  {Test: SendBW, Size: 1, AllSizes: true},
		"always 8":             {Test: AtomicBW, Size: 64},
		"no data to post":      {Test: ReadLat, Inline: 8},
		"inline size is 257":   {Test: SendLat, Inline: 257},
		"for bandwidth tests":  {Test: SendLat, Bidirectional: true},
		"a multiple":           {Test: SendBW, PostList: 4, SignalEvery: 6},
		"fit the tx depth":     {Test: SendBW, PostList: 9, TxDepth: 8},
	} {
		if _, err := planFor(p); !errors.Is(err, ErrInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("%+v: error %v, expected bad input containing %q", p, err, expected)
		}
	}
}

func TestBufferSizeWithAndWithoutVerify(t *testing.T) {
	p, err := planFor(Params{Test: SendBW, Size: 4096, QPs: 4})
	assert.OK(t, err)
	if p.bufferBytes() != 2*4096 {
		t.Errorf("%d bytes of buffers, expected one buffer for each direction", p.bufferBytes())
	}
	p, err = planFor(Params{Test: SendBW, AllSizes: true, Verify: true})
	assert.OK(t, err)
	if local, target := p.layouts(); local.slotCount != p.TxDepth || target.slotCount != p.rxDepth() || p.bufferBytes() > maxVerifyBytes {
		t.Errorf("layouts %+v and %+v, expected a slot for each outstanding message, within %d bytes", local, target, maxVerifyBytes)
	}
}

func TestDefaultDepthShrinksForLargeSizes(t *testing.T) {
	for _, c := range []struct {
		given    Params
		expected []int // at 128 KiB, 1 MiB and 8 MiB
	}{
		{Params{}, []int{512, 64, 8}},
		{Params{TxDepth: 512}, []int{512, 512, 512}},
		{Params{SignalEvery: 16}, []int{512, 64, 32}},
	} {
		c.given.Test, c.given.AllSizes = WriteBW, true
		client := assert.Must(planFor(c.given))(t)
		for _, p := range []*plan{client, assert.Must(planFor(client.Params))(t)} {
			assert.Equal(t, "depths", []int{p.depthAt(128 << 10), p.depthAt(1 << 20), p.depthAt(8 << 20)}, c.expected)
		}
	}
}

func TestPatternDetectsCorruptionOfAnyByte(t *testing.T) {
	p, buf := patternOf(3, 7), make([]byte, 29)
	p.fill(buf)
	assert.OK(t, p.verify(buf))
	if patternOf(3, 8).verify(buf) == nil || patternOf(4, 7).verify(buf) == nil {
		t.Error("the buffer matches the pattern of another message")
	}
	for i := range buf {
		buf[i] ^= 0x10
		if p.verify(buf) == nil {
			t.Errorf("a bit flip in byte %d is not detected", i)
		}
		buf[i] ^= 0x10
	}
}

func TestTagsWrapWithinTheirPhase(t *testing.T) {
	first := firstTag(phase{Number: 5})
	last := first + 1<<tagNumberBits - 1
	if last.next() != first || !last.before(first) || first.before(last) || first.before(first) {
		t.Errorf("%#x does not come just before %#x", last, first)
	}
}

func TestBucketsPreserveExtremeSamples(t *testing.T) {
	h := hlog.NewHistogram()
	for _, sample := range []time.Duration{-1, 0, 1, 24 * time.Hour, math.MaxInt64} {
		hlog.Record(h, sample, 1)
	}
	copied := hlog.NewHistogram()
	for _, b := range toBuckets(h) {
		hlog.Record(copied, b.Value, b.Count)
	}
	if h.TotalCount() != 5 || !copied.Equals(h) {
		t.Errorf("%d samples, and %d after conversion to buckets, expected 5 of the same values", h.TotalCount(), copied.TotalCount())
	}
}
