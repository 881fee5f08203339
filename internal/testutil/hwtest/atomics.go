package hwtest

import (
	"encoding/binary"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

func testAtomics(s suite) {
	s.testEachLayout("values", func(f *fixture, l layout) {
		swap, add := newTransfer(hw.OpCompareSwap, 8, 8), newTransfer(hw.OpFetchAdd, 8, 8)
		miss := swap
		miss.mismatch = true
		chain := []transfer{add, swap, miss, add, add, swap}
		for i := range chain {
			chain[i].local = singleExtent(16*i+i, 8) // The result needs no alignment.
		}
		f.connect(hw.RC).runColdAndWarm(l, append(oneBatchEach(swap, miss, add), chain)...)
	})
	for _, op := range atomicOps {
		for _, o := range origins {
			s.testColdAndWarm("contended/"+op.String()+"/"+string(o), func(f *fixture) { testContention(f, op, o) })
		}
	}
}

// testContention increments one word concurrently from QPs on both devices. Each old value
// must be returned exactly once.
func testContention(f *fixture, op hw.Opcode, o memoryOrigin) {
	const increments = 200
	f.requireCaps(hw.CapAtomic)
	counter := f.nodeB.newRegion(regionKind{o, hw.FullAccess}, f.connect(hw.RC).largeMessageSize())
	clients := []*node{f.nodeA, f.nodeA, f.nodeA, f.nodeB}
	seen := make([][]uint64, len(clients))
	var tasks []func() error
	for i, client := range clients {
		c := exchangeAddresses(client.newEndpoint(hw.QPConfig{}), f.nodeB.newEndpoint(hw.QPConfig{})).start()
		c.a.replaceRegions(defaultLayout.a, c.largeMessageSize())
		c.b.mem = []*region{counter}
		if f.warm {
			c.warmUp()
		}
		wr := hw.SendWR{Op: op, SGL: c.a.sgl(singleExtent(0, 8)), Remote: counter.Remote()}
		tasks = append(tasks, func() (err error) {
			seen[i], err = c.a.increment(wr, increments)
			return err
		})
	}
	counter.withMemory(func(mem []byte) { clear(mem[:8]) })
	f.spawnTasks(tasks...)()

	all := slices.Sorted(slices.Values(slices.Concat(seen...)))
	for expected, actual := range all {
		expectEqual(f, "old value", actual, uint64(expected))
	}
	binary.NativeEndian.PutUint64(counter.model, uint64(len(clients)*increments))
	counter.verify()
}

// increment adds 1 to the remote word n times with the atomic wr, and returns the old values.
func (e *endpoint) increment(wr hw.SendWR, n int) (replaced []uint64, err error) {
	for len(replaced) < n {
		wr.Operand = 1
		if wr.Op == hw.OpCompareSwap {
			wr.Operand += wr.Compare
		}
		if err := e.postAndWait(wr); err != nil {
			return nil, err
		}
		old := binary.NativeEndian.Uint64(wr.SGL[0].Buf)
		if wr.Op == hw.OpFetchAdd || old == wr.Compare {
			replaced = append(replaced, old)
			old++
		}
		wr.Compare = old
	}
	return replaced, nil
}
