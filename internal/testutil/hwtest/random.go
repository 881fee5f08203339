package hwtest

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/dpeng/dpeng/hw"
)

// A rapidTB forwards the failures and cleanups of one property run to rapid, which shrinks the
// input and prints the seed that reproduces it.
type rapidTB struct {
	testing.TB
	rt *rapid.T
}

func (t rapidTB) Fatal(args ...any)                 { t.rt.Fatal(args...) }
func (t rapidTB) Fatalf(format string, args ...any) { t.rt.Fatalf(format, args...) }
func (t rapidTB) Cleanup(fn func())                 { t.rt.Cleanup(fn) }

const (
	maxRandomBatch     = 12       // maximum transfers per batch
	maxRandomSGELength = 10_000   // maximum SGE length
	maxRandomOffset    = 64 << 10 // maximum remote offset; small, so that extents overlap
)

// testRandom checks random mixes of operations against the model.
func testRandom(s suite) {
	if s.target.Sample > 8 {
		return // This test alone costs more than the rest of such a small sample.
	}
	rapid.Check(s.t, func(rt *rapid.T) {
		f := newFixture(rapidTB{s.t, rt}, s.target)
		f.warm = rapid.Bool().Draw(rt, "warm")
		kinds := rapid.SliceOfN(rapid.Map(rapid.SampledFrom(origins), func(o memoryOrigin) regionKind { return regionKind{o, hw.FullAccess} }), 2, 2)
		l := layout{kinds.Draw(rt, "regions of a"), kinds.Draw(rt, "regions of b")}
		c := f.connect(hw.RC).allocateRegions(l, maxRandomBatch*defaultQPSize.SendSGEs*maxRandomSGELength)
		ops := slices.DeleteFunc(slices.Clone(allOps), func(op hw.Opcode) bool { return !f.nodeA.info.Caps.Has(opCaps[op]) })
		for _, ts := range rapid.SliceOfN(batchGenerator(ops), 1, 6).Draw(rt, "batches") {
			c.run(ts...)
			c = c.reversed()
		}
	})
}

// batchGenerator generates batches whose outcome the ordering rules determine: local extents
// do not overlap, and a request that could modify the source of an earlier read or atomic is
// fenced.
func batchGenerator(ops []hw.Opcode) *rapid.Generator[[]transfer] {
	return rapid.Map(rapid.SliceOfN(transferGenerator(ops), 1, maxRandomBatch), func(ts []transfer) []transfer {
		var next int
		var fetched []extent
		for i := range ts {
			t := &ts[i]
			for j := range t.local {
				t.local[j].off = next
				next += t.local[j].n
			}
			if t.op != hw.OpRead && overlap(t.remote, fetched) {
				t.flags |= hw.Fence
			}
			if t.op.IsReadOrAtomic() {
				fetched = append(fetched, t.remote...)
			}
		}
		return ts
	})
}

func overlap(xs, ys []extent) bool {
	for _, x := range xs {
		for _, y := range ys {
			if x.regionIndex == y.regionIndex && x.off < y.off+y.n && y.off < x.off+x.n {
				return true
			}
		}
	}
	return false
}

func transferGenerator(ops []hw.Opcode) *rapid.Generator[transfer] {
	return rapid.Custom(func(rt *rapid.T) transfer {
		in, size := rapid.IntRange(0, 1), rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(0, maxRandomSGELength))
		t := transfer{
			op:    rapid.SampledFrom(ops).Draw(rt, "op"),
			flags: hw.SendFlags(rapid.IntRange(0, 15).Draw(rt, "flags")),
		}
		target := extent{regionIndex: in.Draw(rt, "remote region"), off: rapid.IntRange(0, maxRandomOffset).Draw(rt, "offset")}
		if t.op.IsAtomic() {
			t.local, t.mismatch = []extent{{regionIndex: in.Draw(rt, "region"), n: 8}}, rapid.Bool().Draw(rt, "mismatch")
			target.off &^= 7
		} else {
			for range rapid.IntRange(0, defaultQPSize.SendSGEs).Draw(rt, "entries") {
				t.local = append(t.local, extent{regionIndex: in.Draw(rt, "region"), n: size.Draw(rt, "length")})
			}
		}
		target.n = totalLength(t.local)
		t.remote = []extent{target}
		if t.op.IsSend() { // The receive continues in the other region.
			head := rapid.IntRange(0, target.n).Draw(rt, "split")
			t.remote = []extent{{target.regionIndex, target.off, head}, {1 - target.regionIndex, target.off, target.n - head + size.Draw(rt, "spare")}}
		}
		if t.op.IsReadOrAtomic() || target.n > defaultQPSize.Inline {
			t.flags &^= hw.Inline
		}
		if !consumesRecv(t.op) {
			t.flags &^= hw.Solicited
		}
		return t
	})
}
