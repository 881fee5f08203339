package driver

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/dpeng/dpeng/hw"
)

// ErrDeviceClosed is what a closed device returns.
var ErrDeviceClosed = fmt.Errorf("device: %w", hw.ErrClosed)

// Objects holds the objects that were created from one device. The zero value is empty.
type Objects struct {
	// Mutex is held to create or close anything. The data path never acquires it.
	sync.Mutex
	open      map[uint32]*Object // by Serial
	closed    bool
	serial    uint64
	allocated []*Region // from Alloc, by address
}

// An Object tracks the lifetime of anything created from a device. It cannot be closed
// while other objects use it. The lock of owner guards its fields.
type Object struct {
	owner   *Objects
	kind    string
	serial  uint64 // increases in the order of creation
	uses    []*Object
	users   int
	release func() error
}

// Create calls build if the device and all of uses are open. build returns the function
// that frees the object. Both run under the lock.
func (t *Objects) Create(o *Object, kind string, uses []*Object, build func() (release func() error, err error)) error {
	t.Lock()
	defer t.Unlock()
	if t.closed {
		return fmt.Errorf("create %s: %w", kind, ErrDeviceClosed)
	}
	for _, used := range uses {
		if used.owner != t {
			return fmt.Errorf("create %s: %w: its %s belongs to another device", kind, hw.ErrInvalid, used.kind)
		}
		if err := used.checkOpen(); err != nil {
			return fmt.Errorf("create %s: %w", kind, err)
		}
	}

	if len(t.open) == serialMask {
		return fmt.Errorf("create %s: %w: a device has at most %d objects", kind, hw.ErrLimit, serialMask)
	}
	for t.serial++; t.serial&serialMask == 0 || t.open[uint32(t.serial&serialMask)] != nil; {
		t.serial++
	}
	*o = Object{owner: t, kind: kind, serial: t.serial, uses: uses}
	release, err := build()
	if err != nil {
		return fmt.Errorf("create %s: %w", kind, err)
	}
	o.release = release
	for _, used := range o.uses {
		used.users++
	}
	if t.open == nil {
		t.open = map[uint32]*Object{}
	}
	t.open[o.Serial()] = o
	return nil
}

// Close closes every object, newest first so that none is in use, and then runs
// last. A second call does nothing.
func (t *Objects) Close(last func() error) (err error) {
	t.Lock()
	defer t.Unlock()
	if t.closed {
		return nil
	}
	t.closed = true
	newestFirst := func(a, b *Object) int { return cmp.Compare(b.serial, a.serial) }
	for _, o := range slices.SortedFunc(maps.Values(t.open), newestFirst) {
		err = errors.Join(err, o.close())
	}
	return errors.Join(err, last())
}

// serialMask limits a serial number to the width of an adapter's CQ and PD number fields.
const serialMask = 1<<24 - 1

// Serial returns a number of 24 bits, other than 0, that no other open object has.
func (o *Object) Serial() uint32 { return uint32(o.serial & serialMask) }

// RunIfOpen runs f under the lock, unless the object is closed.
func (o *Object) RunIfOpen(f func() error) error {
	o.owner.Lock()
	defer o.owner.Unlock()
	if err := o.checkOpen(); err != nil {
		return err
	}
	return f()
}

func (o *Object) checkOpen() error {
	if o.release == nil {
		return fmt.Errorf("%s: %w", o.kind, hw.ErrClosed)
	}
	return nil
}

// Close frees the object, unless it is in use.
func (o *Object) Close() error {
	o.owner.Lock()
	defer o.owner.Unlock()
	return o.close()
}

func (o *Object) close() error {
	if o.release == nil {
		return nil
	}
	if o.users > 0 {
		return fmt.Errorf("close %s: %w: close what uses it first", o.kind, hw.ErrBusy)
	}
	err := o.release()
	o.release = nil
	for _, used := range o.uses {
		used.users--
	}
	delete(o.owner.open, o.Serial())
	return err
}
