package bench

import (
	"slices"
	"strings"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// A Test is an operation and the metric to measure: latency or bandwidth.
type Test string

// The tests. Send and write latency is half a round trip; read and atomic
// latency is a whole one.
const (
	SendLat   Test = "send-lat"
	SendBW    Test = "send-bw"
	WriteLat  Test = "write-lat"
	WriteBW   Test = "write-bw"
	ReadLat   Test = "read-lat"
	ReadBW    Test = "read-bw"
	AtomicLat Test = "atomic-lat"
	AtomicBW  Test = "atomic-bw"
)

// Tests lists every test.
func Tests() []Test {
	return []Test{SendLat, SendBW, WriteLat, WriteBW, ReadLat, ReadBW, AtomicLat, AtomicBW}
}

// IsLatency reports whether t is a latency test, with one operation outstanding.
func (t Test) IsLatency() bool { return strings.HasSuffix(string(t), "-lat") }

func (t Test) isValid() bool { return slices.Contains(Tests(), t) }

func (t Test) op() hw.Opcode {
	switch t {
	case SendLat, SendBW:
		return hw.OpSend
	case WriteLat, WriteBW:
		return hw.OpWrite
	case ReadLat, ReadBW:
		return hw.OpRead
	default:
		return hw.OpFetchAdd
	}
}

// isEchoed reports whether the server replies to each message.
func (t Test) isEchoed() bool { return t == SendLat || t == WriteLat }

// An API is a level of dpeng's interface.
type API string

// The APIs that a test can use.
const (
	Actor  API = "actor"  // a run-to-completion actor of an engine
	Direct API = "direct" // a loop that polls the device
)

// Suite returns the standard suite: base with each of a list of tests and sizes.
func Suite(base Params) []Params {
	if base.Iterations == 0 && base.Duration == 0 {
		base.Duration = 500 * time.Millisecond
	}
	var suite []Params
	add := func(test Test, sizes ...int) {
		for _, size := range sizes {
			base.Test, base.Size = test, size
			suite = append(suite, base)
		}
	}
	add(SendLat, 64)
	add(WriteLat, 64)
	add(ReadLat, 64)
	add(AtomicLat, atomicSize)
	add(SendBW, 64, 4<<10, 64<<10)
	add(WriteBW, 4<<10, 1<<20)
	add(ReadBW, 4<<10, 1<<20)
	add(AtomicBW, atomicSize)
	return suite
}
