package ring_test

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A testRing is both sides of a ring, and a model of its contents.
type testRing struct {
	t     *testing.T
	mem   []byte
	out   ring.Producer
	in    ring.Consumer
	model [][]byte
}

func newTestRing(t *testing.T) *testRing {
	mem := make([]byte, ring.SPSCSize)
	return &testRing{t: t, mem: mem, out: ring.NewProducer(mem), in: ring.NewConsumer(mem)}
}

// put publishes record, and reports whether there was space.
func (p *testRing) put(record []byte) bool {
	p.out.Free(p.out.Consumed())
	buffer := p.out.Reserve()
	if buffer != nil {
		p.out.Publish(copy(buffer, record))
		p.model = append(p.model, record)
	}
	return buffer != nil
}

// get consumes a record if the model has one, and reports whether it did.
func (p *testRing) get() bool {
	p.t.Helper()
	assert.Equal(p.t, "Ready", p.in.Ready(), len(p.model) > 0)
	if len(p.model) == 0 {
		return false
	}
	if actual := assert.Must(p.in.Next())(p.t); !bytes.Equal(actual, p.model[0]) {
		p.t.Fatalf("a record of %d bytes came as %d other ones", len(p.model[0]), len(actual))
	}
	p.model = p.model[1:]
	p.in.Release()
	return true
}

func TestSPSCRingMatchesModel(t *testing.T) {
	for seed := range uint64(8) {
		p, random := newTestRing(t), rand.New(rand.NewPCG(seed, 0))
		randomBytes := make([]byte, 2*ring.MaxRecordSize)
		for i := range randomBytes {
			randomBytes[i] = byte(random.Uint32())
		}
		for step := range 2000 {
			// Filling and draining phases alternate.
			if random.IntN(10) < 3+4*(step/200%2) {
				p.get()
				continue
			}
			sizes := []int{0, 1, 55, 56, 57, random.IntN(4096), random.IntN(ring.MaxRecordSize), ring.MaxRecordSize}
			if !p.put(randomBytes[random.IntN(ring.MaxRecordSize):][:sizes[random.IntN(len(sizes))]]) && len(p.model) == 0 {
				t.Fatalf("seed %d: an empty ring has no space", seed)
			}
		}
	}
}

func TestReserveFailsOnFullRingUntilFree(t *testing.T) {
	for _, size := range []int{0, 1000, ring.MaxRecordSize} {
		p := newTestRing(t)
		for p.put(bytes.Repeat([]byte{byte(len(p.model))}, size)) {
		}
		for p.get() {
		}
		if held := int(p.in.Position()); held > ring.SPSCCapacity || held < ring.SPSCCapacity-2*ring.MaxRecordSize {
			t.Errorf("records of %d bytes filled %d of %d", size, held, ring.SPSCCapacity)
		}
		assert.Equal(t, "space before Free", p.out.Reserve() != nil, false)
		assert.Equal(t, "space after Free", p.put(nil), true)
	}
}

// A second ring runs one wrap ahead, to produce the headers of the next wrap. The first
// ring's payload is a copy of those headers.
func TestStalePayloadIsNotMistakenForHeader(t *testing.T) {
	const lines = ring.SPSCCapacity / ring.CacheLine
	future, p := newTestRing(t), newTestRing(t)
	for range 2 * lines {
		future.put(nil)
		future.get()
	}
	for p.in.Position() < ring.SPSCCapacity {
		buffer := p.out.Reserve()
		p.put(future.mem[memutil.Addr(buffer)-memutil.Addr(p.mem):][:ring.MaxRecordSize])
		p.get()
		p.out.Free(p.out.Consumed())
	}
	for range lines {
		p.put(nil)
		p.get()
		p.get() // Nothing is ready.
	}
}

func TestPositionsWrap(t *testing.T) {
	p := newTestRing(t)
	for last := ring.Position(0); p.in.Position() >= last; {
		last = p.in.Position()
		p.out.Free(p.out.Consumed())
		if p.out.Reserve() == nil {
			t.Fatalf("no space at %#x", last)
		}
		end := p.out.Publish(ring.MaxRecordSize - 100)
		if !p.in.Ready() || assert.Err(p.in.Next()) != nil || p.in.Ready() || !end.Reached(last) || last.Reached(end) {
			t.Fatalf("the record from %#x to %#x was not consumed exactly once", last, end)
		}
		p.in.Release()
	}
	p.put([]byte("beyond 4 GiB"))
	p.get()
}

func TestCorruptLengthIsAnError(t *testing.T) {
	p := newTestRing(t)
	p.out.Publish(ring.MaxRecordSize + 1)
	assert.Error(t, assert.Err(p.in.Next()), ring.ErrCorrupt, "corrupt")
}

func TestSPSCRingBetweenGoroutines(t *testing.T) {
	const records = 20_000
	p := newTestRing(t)
	record := func(i int) []byte { return bytes.Repeat([]byte{byte(i)}, i%300) }
	go func() {
		for i := 0; i < records && t.Context().Err() == nil; {
			if buffer := p.out.Reserve(); buffer != nil {
				p.out.Publish(copy(buffer, record(i)))
				i++
			} else {
				runtime.Gosched()
				p.out.Free(p.out.Consumed())
			}
		}
	}()
	for i := range records {
		assert.WaitUntil(t, "a record", p.in.Ready)
		if actual, err := p.in.Next(); err != nil || !bytes.Equal(actual, record(i)) {
			t.Fatalf("record %d is %x, error %v", i, actual, err)
		}
		p.in.Release()
	}
}
