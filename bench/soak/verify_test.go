package soak

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"
	"testing/synctest"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func newRound(size int, caps hw.Caps) *round {
	window := Config{Size: size}.bufferSize()
	return &round{key: 1, caps: caps, maxSize: size, bufferSize: window, patterns: newPatternPair(window)}
}

const allCaps = hw.CapAtomic | hw.CapInvalidate

// simulateRound executes a round as a device would, running operation i times(i) times.
func simulateRound(r *round, times func(i int) int) (memory [2][]byte) {
	for side := range memory {
		memory[side] = make([]byte, len(r.initial[side]))
		r.fillBuffer(memory[side], role(side))
	}
	for i, s := range r.ops {
		local, remote := memory[initiator][s.offset:][:s.size], memory[target][s.offset:][:s.size]
		for range times(i) {
			if !s.opcode.IsReadOrAtomic() {
				copy(remote, local)
				continue
			}
			copy(local, remote)
			if s.opcode == hw.OpFetchAdd {
				binary.NativeEndian.PutUint64(remote, binary.NativeEndian.Uint64(remote)+s.operand)
			} else if s.opcode == hw.OpCompareSwap && !s.compareFails {
				binary.NativeEndian.PutUint64(remote, s.operand)
			}
		}
	}
	return memory
}

func passesVerification(r *round, memory [2][]byte) bool {
	return r.verify(memory[initiator], initiator) == nil && r.verify(memory[target], target) == nil
}

func TestOnlyLossReplacesStallFailure(t *testing.T) {
	for _, c := range []struct{ first, second, expected Kind }{{Stall, Loss, Loss}, {Stall, Error, Stall}, {Mismatch, Loss, Mismatch}} {
		conn := &connection{node: &node{Peers: make([]string, 1)}, stopped: make(chan struct{})}
		conn.fail(&Failure{Kind: c.first})
		conn.fail(&Failure{Kind: c.second})
		assert.Equal(t, fmt.Sprint(c.first, ", then ", c.second), conn.failure.Kind, c.expected)
	}
}

func TestEveryByteIsVerified(t *testing.T) {
	r := newRound(64, allCaps)
	for number := range 8 {
		r.generate(number)
		memory := simulateRound(r, func(int) int { return 1 })
		assert.Equal(t, "passes verification", passesVerification(r, memory), true)
		for side, bytes := range memory {
			for at := range bytes {
				bytes[at] ^= 0x10
				f := r.verify(bytes, role(side))
				bytes[at] ^= 0x10
				isLocated := false
				for _, s := range r.ops {
					isLocated = isLocated || f != nil && f.Op == s.opcode.String() && s.offset+f.Offset == at
				}
				if !isLocated {
					t.Fatalf("round %d, role %d, byte %d: failure %v, expected one at that byte", number, side, at, f)
				}
			}
		}
	}
}

func TestVerifyDetectsMissingWriteAndDuplicateAtomic(t *testing.T) {
	r := newRound(4096, allCaps)
	for number := range 50 {
		r.generate(number)
		for i, s := range r.ops {
			for times, expectedValid := range map[int]bool{0: s.size == 0, 2: !s.opcode.IsAtomic() || s.opcode == hw.OpCompareSwap && s.compareFails} {
				memory := simulateRound(r, func(j int) int { return map[bool]int{true: times, false: 1}[j == i] })
				assert.Equal(t, s.opcode.String(), passesVerification(r, memory), expectedValid)
			}
		}
	}
}

func TestRoundsCoverSupportedOpcodesAndSizes(t *testing.T) {
	const size = 1 << 20
	for caps, expected := range map[hw.Caps]int{allCaps: 8, 0: 5} {
		r, again := newRound(size, caps), newRound(size, caps)
		ops, magnitudes, largest := map[hw.Opcode]bool{}, map[int]bool{}, 0
		for number := range 2000 {
			r.generate(number)
			for _, s := range r.ops {
				ops[s.opcode], magnitudes[bits.Len(uint(s.size))], largest = true, true, max(largest, s.size)
			}
		}
		assert.Equal(t, "operations, magnitudes and the largest size", []int{len(ops), len(magnitudes), largest}, []int{expected, 22, size})
		again.generate(r.number)
		assert.Equal(t, "the same key and number", again.ops, r.ops)
	}
}

func TestRequestTrackerDetectsLossAndDuplicates(t *testing.T) {
	type completion struct {
		request uint64
		status  hw.Status
	}
	for name, c := range map[string]struct {
		completions []completion
		expected    Kind
	}{
		"in order":             {[]completion{{0, 0}, {2, 0}, {3, 0}}, ""},
		"flushed":              {[]completion{{0, hw.Flushed}, {1, hw.Flushed}, {2, hw.Flushed}}, ""},
		"skipped":              {[]completion{{2, 0}}, Loss},
		"skipped by the flush": {[]completion{{0, hw.RetryExceeded}, {2, hw.Flushed}}, Loss},
		"twice":                {[]completion{{0, 0}, {0, 0}}, Duplicate},
		"never posted":         {[]completion{{4, 0}}, Mismatch},
	} {
		tracker := requestTracker{qp: 9, posted: 1 << 40, completed: 1 << 40}
		first := tracker.addRequest(request{})
		for _, unsignaled := range []bool{true, false, false} {
			tracker.addRequest(request{unsignaled: unsignaled})
		}
		var actual Kind
		for _, e := range c.completions {
			if _, f := tracker.completeRequest(&hw.Completion{ID: first + e.request, QPN: 9, Status: e.status}); f != nil {
				actual = f.Kind
			}
		}
		assert.Equal(t, name, actual, c.expected)
	}
}

func TestVerifyCompletionDetectsEachWrongField(t *testing.T) {
	var tracker requestTracker
	r := request{op: hw.OpRecv, size: 5, flags: hw.HasImm, imm: 7}
	good := hw.Completion{ID: tracker.addRequest(r), Op: hw.OpRecv, Len: 5, Flags: hw.HasImm, Imm: 7}
	assert.Equal(t, "a correct completion", tracker.verifyCompletion(&good, &r), nil)
	for _, field := range []string{"Op", "Len", "Flags", "Imm"} {
		bad := good
		reflect.ValueOf(&bad).Elem().FieldByName(field).SetZero()
		assert.Equal(t, field, tracker.verifyCompletion(&bad, &r).Kind, Mismatch)
	}
}

func TestPortErrorsAccumulateSysfsCounters(t *testing.T) {
	sys := fstest.MapFS{}
	set := func(name, text string) { sys["p/"+name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	set("counters/symbol_error", "65530")
	set("counters/link_downed", "2")
	set("counters/port_xmit_data", "0")
	set("counters/port_rcv_errors", "N/A (no PMA)")
	set("hw_counters/out_of_buffer", "0")
	counters := newPortErrors(func() map[string]uint64 {
		all := map[string]uint64{}
		readErrorCounters(all, sys, "p")
		return all
	})
	set("counters/symbol_error", "65534")
	set("counters/port_xmit_data", "999")
	counters.update()
	set("counters/symbol_error", "3") // The counter was reset.
	set("hw_counters/out_of_buffer", "5000000000")
	assert.Equal(t, "increases", counters.update(), map[string]uint64{"symbol_error": 7, "out_of_buffer": 5e9})
}

func TestLeakDetectorChecksEveryResource(t *testing.T) {
	for i, name := range usageNames {
		d := newLeakDetector(Config{Peers: pairPeers, QPs: 1, Size: 1})
		assert.OK(t, d.checkUnderLoad())
		*d.loadLimits.fields()[i] = -1
		for range leakSampleCount - 1 {
			assert.OK(t, d.checkUnderLoad())
		}
		assert.Equal(t, name, strings.Contains(fmt.Sprint(d.checkUnderLoad()), name), true)
	}
}

func TestWaitForBaselineDetectsHeapGrowth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := newLeakDetector(Config{Peers: pairPeers, QPs: 1, Size: 1})
		retained := make([]byte, 32<<20)
		assert.Contains(t, fmt.Sprint(d.waitForBaseline(time.Minute)), "bytes of heap")
		runtime.KeepAlive(retained)
		assert.OK(t, d.waitForBaseline(time.Minute))
	})
}

func FuzzMessage(f *testing.F) {
	f.Add([]byte(`{"Soak":2,"message":{"Close":{"Failure":{"kind":"leak","detail":"\u001b[2J"}}}}`))
	f.Add([]byte(`GET / HTTP/1.1`))
	f.Fuzz(func(t *testing.T, line []byte) {
		if m, err := protocol.Decode(line); err == nil && m.Close != nil && m.Close.Failure != nil && !isPrintableName(m.Close.Failure.String()) {
			t.Errorf("%q is not safe to print", m.Close.Failure)
		}
	})
}
