package ring

import (
	"sync/atomic"
	"unsafe"
)

// A Word32 is an atomic word that publishes memory to another goroutine, process or device.
// Unlike sync/atomic it has StoreRelease and relaxed accesses, and the race detector sees
// its ordering even in mapped memory.
type Word32 struct{ v uint32 }

// A Word64 is a [Word32] of 64 bits.
type Word64 struct{ v uint64 }

// At32 returns the word in the first 4 bytes of b, which must be aligned.
func At32(b []byte) *Word32 { return (*Word32)(unsafe.Pointer((*[4]byte)(b))) }

// At64 returns the word in the first 8 bytes of b, which must be aligned.
func At64(b []byte) *Word64 { return (*Word64)(unsafe.Pointer((*[8]byte)(b))) }

// Load reads the word ahead of every later memory access.
func (w *Word32) Load() uint32 {
	v := atomic.LoadUint32(w.ptr())
	raceAcquire(uintptr(unsafe.Pointer(w)))
	return v
}

// StoreRelease writes the word after every earlier memory access, as seen by a CPU or a
// device. Unlike Store it does not order later loads, and so never stalls.
func (w *Word32) StoreRelease(v uint32) {
	raceRelease(uintptr(unsafe.Pointer(w)))
	storeRelease(w.ptr(), v)
}

// LoadRelaxed reads the word with no ordering. There must be no concurrent writer.
func (w *Word32) LoadRelaxed() uint32 { return w.v }

// StoreRelaxed writes the word with no ordering. There must be no concurrent reader.
func (w *Word32) StoreRelaxed(v uint32) { w.v = v }

// Store writes the word as a full barrier between CPUs.
func (w *Word32) Store(v uint32) { w.Swap(v) }

// Swap is Store that returns the old value.
func (w *Word32) Swap(v uint32) uint32 {
	raceRelease(uintptr(unsafe.Pointer(w)))
	old := atomic.SwapUint32(w.ptr(), v)
	raceAcquire(uintptr(unsafe.Pointer(w)))
	return old
}

// Load reads the word ahead of every later memory access.
func (w *Word64) Load() uint64 {
	v := atomic.LoadUint64(w.ptr())
	raceAcquire(uintptr(unsafe.Pointer(w)))
	return v
}

// Store writes the word as a full barrier between CPUs.
func (w *Word64) Store(v uint64) { w.Swap(v) }

// Swap is Store that returns the old value.
func (w *Word64) Swap(v uint64) uint64 {
	raceRelease(uintptr(unsafe.Pointer(w)))
	return atomic.SwapUint64(w.ptr(), v)
}

// CompareAndSwap stores v if the word is old, and reports whether it did.
func (w *Word64) CompareAndSwap(old, v uint64) bool {
	raceRelease(uintptr(unsafe.Pointer(w)))
	return atomic.CompareAndSwapUint64(w.ptr(), old, v)
}

// ptr is &w.v without the nil check. That is a load, which would stall on a
// cache line that a store could be queued for, and would read a device's register.
func (w *Word32) ptr() *uint32 { return (*uint32)(unsafe.Pointer(w)) }
func (w *Word64) ptr() *uint64 { return (*uint64)(unsafe.Pointer(w)) }
