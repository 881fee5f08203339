package hwtest

import (
	"bytes"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
)

// guardSize is the number of bytes before and after the usable part of a region.
const guardSize = 128

// A memoryOrigin is the source of a region's memory: PD.Alloc or the Go heap.
type memoryOrigin string

const (
	allocated memoryOrigin = "alloc"
	heap      memoryOrigin = "heap"
)

var origins = []memoryOrigin{allocated, heap}

// A regionKind describes a region to create.
type regionKind struct {
	origin memoryOrigin
	access hw.Access
}

// revocable describes a region whose key a send with invalidate can revoke.
var revocable = regionKind{allocated, hw.FullAccess | hw.RemoteInvalidate}

// A layout lists the regions of the two endpoints of a connection.
type layout struct{ a, b []regionKind }

// newLayout returns a layout of one region per endpoint, with hw.FullAccess.
func newLayout(a, b memoryOrigin) layout {
	return layout{[]regionKind{{a, hw.FullAccess}}, []regionKind{{b, hw.FullAccess}}}
}

var defaultLayout = newLayout(allocated, allocated)

// A region is an MR and a model of its expected contents.
type region struct {
	hw.MR
	owner  *node
	access hw.Access
	model  []byte // off the Go heap, to avoid the race detector's overhead
}

// newRegion returns a region of random data with size bytes between its guard areas.
func (n *node) newRegion(k regionKind, size int) *region {
	size += 2 * guardSize
	r := &region{owner: n, access: k.access, model: n.mmap(size, unix.PROT_READ|unix.PROT_WRITE)}
	var err error
	if k.origin == heap {
		r.MR, err = n.pd.Register(make([]byte, size), k.access)
	} else {
		r.MR, err = n.pd.Alloc(size, k.access)
	}
	must(n, err)
	r.randomize(0, size)
	return r
}

// mmap returns anonymous memory that is unmapped when the test finishes.
func (f *fixture) mmap(size, prot int) []byte {
	mem, err := unix.Mmap(-1, 0, size, prot, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_POPULATE)
	must(f, err)
	f.Cleanup(func() { must(f, unix.Munmap(mem)) })
	return mem
}

// randomize fills n bytes at off, in the region and its model, with new random data.
func (r *region) randomize(off, n int) {
	// Long data repeats with a prime period, which divides no packet or ring size.
	const period = 1021
	randomData := r.model[off : off+n]
	var bits uint64
	for i := range min(n, period) {
		if i%8 == 0 {
			bits = r.owner.rand.Uint64()
		}
		randomData[i], bits = byte(bits), bits>>8
	}
	for filled := period; filled < n; filled *= 2 {
		copy(randomData[filled:], randomData[:filled])
	}
	r.withMemory(func(mem []byte) { copy(mem[off:], randomData) })
}

// withMemory calls fn with the region's memory, holding the poller's lock.
func (r *region) withMemory(fn func(mem []byte)) {
	r.owner.mu.Lock()
	defer r.owner.mu.Unlock()
	fn(r.Bytes())
}

// verify compares the memory, including the guard areas, with the model.
func (r *region) verify() {
	r.owner.Helper()
	r.withMemory(func(mem []byte) {
		r.owner.Helper()
		if bytes.Equal(mem, r.model) {
			return
		}
		for i, expected := range r.model {
			if mem[i] != expected {
				stop := min(i+16, len(mem))
				r.owner.Fatalf("a region of %d bytes differs from its model at offset %d:\n  actual % x\nexpected % x",
					len(mem)-2*guardSize, i-guardSize, mem[i:stop], r.model[i:stop])
			}
		}
	})
}

// An extent is n bytes of an endpoint's region mem[regionIndex]. off is relative to the end of
// the leading guard area.
type extent struct{ regionIndex, off, n int }

// singleExtent returns a list of one extent in an endpoint's first region.
func singleExtent(off, n int) []extent { return []extent{{off: off, n: n}} }

func totalLength(xs []extent) (n int) {
	for _, x := range xs {
		n += x.n
	}
	return n
}

func (e *endpoint) sgl(xs []extent) []hw.SGE {
	sgl := make([]hw.SGE, len(xs))
	for i, x := range xs {
		sgl[i] = e.mem[x.regionIndex].SGE(guardSize+x.off, x.n)
	}
	return sgl
}

func (e *endpoint) remote(x extent) hw.Remote {
	return e.mem[x.regionIndex].Remote().Add(guardSize + x.off)
}

func (e *endpoint) modelOf(x extent) []byte {
	return e.mem[x.regionIndex].model[guardSize+x.off:][:x.n]
}

// gather reads from the model.
func (e *endpoint) gather(xs []extent) []byte {
	if len(xs) == 1 {
		return e.modelOf(xs[0])
	}
	var data []byte
	for _, x := range xs {
		data = append(data, e.modelOf(x)...)
	}
	return data
}

// scatter writes to the model.
func (e *endpoint) scatter(xs []extent, data []byte) {
	for _, x := range xs {
		data = data[copy(e.modelOf(x), data):]
	}
}

func (e *endpoint) randomize(xs []extent) {
	for _, x := range xs {
		e.mem[x.regionIndex].randomize(guardSize+x.off, x.n)
	}
}

// syncModel copies xs from memory to the model, for bytes whose contents are unspecified.
func (e *endpoint) syncModel(xs []extent) {
	for _, x := range xs {
		e.mem[x.regionIndex].withMemory(func(mem []byte) { copy(e.modelOf(x), mem[guardSize+x.off:]) })
	}
}

func (e *endpoint) verify() {
	e.Helper()
	for _, r := range e.mem {
		r.verify()
	}
}

// replaceRegions closes the endpoint's regions and creates new ones.
func (e *endpoint) replaceRegions(kinds []regionKind, size int) {
	for _, r := range e.mem {
		must(e, r.Close())
	}
	e.mem = nil
	for _, k := range kinds {
		e.mem = append(e.mem, e.newRegion(k, size))
	}
}
