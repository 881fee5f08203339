//go:build verbs && cgo

package verbs

import (
	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type pd struct {
	driver.Object
	keys   driver.KeyTable
	device *device
	kernel ibv.PD
}

func (d *device) NewPD() (hw.PD, error) {
	p := &pd{device: d}
	err := d.create(&p.Object, "PD", nil, func() (_ func() error, err error) {
		p.kernel, err = d.context.NewPD()
		return p.kernel.Close, err
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

type ah struct {
	driver.AH
	pd      *pd
	current atomic.Pointer[ibv.AH] // nil once closed
}

func (p *pd) NewAH(port int, path hw.Path) (hw.AH, error) {
	a := &ah{Port: port, pd: p}
	if err := p.device.objects.CreateAH(&a.AH, &p.Object, func() error { return a.setPath(path) }, func() { a.current.Swap(nil).Release() }); err != nil {
		return nil, err
	}
	return a, nil
}

// setPath replaces the kernel's address handle, which is immutable.
func (a *ah) setPath(path hw.Path) error {
	d := a.pd.device
	if err := d.CheckPath(a.Port, path); err != nil {
		return err
	}
	next, err := a.pd.kernel.NewAH(a.Port, d.adaptPath(a.Port, path))
	if err != nil {
		return explainPath(path, err)
	}
	vector, err := d.path.addressVector(next)
	if err != nil {
		next.Release()
		return err
	}
	a.SetDestination(path, vector)
	a.current.Swap(next).Release()
	return nil
}

// Current implements [ibv.AHHolder].
func (a *ah) Current() *ibv.AH { return a.current.Load() }

func (a *ah) Modify(path hw.Path) error { return a.RunIfOpen(func() error { return a.setPath(path) }) }
