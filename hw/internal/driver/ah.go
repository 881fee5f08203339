package driver

import (
	"fmt"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// An AH implements [format.AH] except for Modify.
type AH struct {
	Object
	Port int

	pd     *Object
	to     atomic.Pointer[address] // replaced whole, since posts read it with no lock
	closed atomic.Bool
}

type address struct {
	path   hw.Path
	vector format.AV
}

// CreateAH is [Objects.Create] for an address handle. initialize must call
// [AH.SetDestination].
func (t *Objects) CreateAH(a *AH, pd *Object, initialize func() error, free func()) error {
	a.pd = pd
	return t.Create(&a.Object, "address handle", []*Object{pd}, func() (func() error, error) {
		return func() error {
			a.closed.Store(true)
			free()
			return nil
		}, initialize()
	})
}

// SetDestination replaces the handle's path and address vector.
func (a *AH) SetDestination(path hw.Path, vector format.AV) { a.to.Store(&address{path, vector}) }

// Query implements [hw.AH].
func (a *AH) Query() (int, hw.Path) { return a.Port, a.to.Load().path }

// Vector implements [format.AH].
func (a *AH) Vector() *format.AV { return &a.to.Load().vector }

func (a *AH) handle() *AH { return a }

// CheckAH returns an error unless handle is open and belongs to pd.
func CheckAH(pd *Object, handle hw.AH) error {
	if ours, ok := handle.(interface{ handle() *AH }); ok {
		switch a := ours.handle(); {
		case a.pd != pd:
		case a.closed.Load():
			return fmt.Errorf("address handle: %w", hw.ErrClosed)
		default:
			return nil
		}
	}
	return fmt.Errorf("%w: the address handle belongs to another protection domain", hw.ErrInvalid)
}
