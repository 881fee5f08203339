package memutil

import "unsafe"

// View returns the T in the first bytes of b, which must be aligned for it. T
// must hold no pointers.
func View[T any](b []byte) *T {
	var t T
	return (*T)(unsafe.Pointer(unsafe.SliceData(b[:unsafe.Sizeof(t):len(b)])))
}

// Slots is [View] for as many values of T as fit in b.
func Slots[T any](b []byte) []T {
	var t T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b))/unsafe.Sizeof(t))
}

// Bytes is the inverse of [Slots].
func Bytes[T any](slots []T) []byte {
	var t T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(slots))), uintptr(len(slots))*unsafe.Sizeof(t))
}

// Addr returns the virtual address of b, as it appears in a WQE.
func Addr(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
