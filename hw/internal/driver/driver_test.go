package driver

import (
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// A long-running process creates more than 2^32 objects.
func TestSerialWrapSkipsOpenObjects(t *testing.T) {
	var all Objects
	create := func() *Object {
		o := new(Object)
		assert.OK(t, all.Create(o, "CQ", nil, func() (func() error, error) { return func() error { return nil }, nil }))
		return o
	}
	create()
	second := create()
	create()
	assert.OK(t, second.Close())
	all.serial = 1<<32 - 2
	assert.Equal(t, "serials", []uint32{create().Serial(), create().Serial(), create().Serial()}, []uint32{serialMask, 2, 4})
}

func TestLatencyBuckets(t *testing.T) {
	for sample, expected := range map[time.Duration]int{-1: 0, 0: 0, 256: 0, 257: 1, 512: 1, 513: 2, 1 << 33: 25, 1<<33 + 1: 26, time.Hour: 26} {
		var l hw.Latencies
		recordLatency(&l, sample)
		assert.Equal(t, "bucket of "+sample.String(), slices.Index(l.Counts[:], 1), expected)
		assert.Equal(t, "within its bound", sample <= l.Bound(expected) || expected == len(l.Counts)-1, true)
	}
}

func TestValidTransitions(t *testing.T) {
	for from, expected := range map[hw.State][]hw.State{
		hw.StateRTS:       {hw.StateReset, hw.StateRTS, hw.StateSQD, hw.StateError},
		hw.StateError + 1: nil,
	} {
		var actual []hw.State
		for to := range hw.StateError + 2 {
			if isValidTransition(from, to) {
				actual = append(actual, to)
			}
		}
		assert.Equal(t, "states after "+from.String(), actual, expected)
	}
}
