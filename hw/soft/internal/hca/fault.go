package hca

import (
	"runtime/debug"

	"github.com/dpeng/dpeng/internal/memcopy"
)

// An adapter pins the pages of a region. The software HCA cannot, so memory from
// Register may fault later, as a mapped file does once it is truncated. Every access
// to such memory goes through the methods in this file.

// MayFault reports whether r is memory that the application owns. A nil region stands
// for inline data.
func (r *Region) MayFault() bool { return r != nil && r.Segment == nil }

// TryAccess calls access, which reads or writes r and changes no other state. It
// returns false if that faulted.
func (r *Region) TryAccess(access func()) bool {
	if r.MayFault() {
		return recoverFault(access)
	}
	access()
	return true
}

// Copy copies src to dst, one of which lies in r. It returns false if that faulted.
func (r *Region) Copy(dst, src []byte) bool {
	if r.MayFault() {
		return recoverFault(func() { memcopy.Copy(dst, src) })
	}
	memcopy.Copy(dst, src)
	return true
}

func recoverFault(access func()) (ok bool) {
	previous := debug.SetPanicOnFault(true)
	defer func() {
		if debug.SetPanicOnFault(previous); ok {
			return
		}
		reason := recover()
		if _, isFault := reason.(interface{ Addr() uintptr }); !isFault {
			panic(reason)
		}
	}()
	access()
	return true
}
