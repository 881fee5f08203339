package soft

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

type pd struct {
	driver.Object
	owner *device
	keys  driver.KeyTable
}

func (d *device) NewPD() (hw.PD, error) {
	p := &pd{owner: d}
	if err := d.objects.Create(&p.Object, "PD", nil, func() (func() error, error) { return func() error { return nil }, nil }); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *pd) CheckSGE(sge hw.SGE, required hw.Access) error { return p.keys.Check(sge, required) }

func (p *pd) num() hca.PD { return hca.PD(p.Serial()) }

type ah struct {
	driver.AH
	pd *pd
}

func (p *pd) NewAH(port int, path hw.Path) (hw.AH, error) {
	a := &ah{Port: port, pd: p}
	if err := p.owner.objects.CreateAH(&a.AH, &p.Object, func() error { return a.Modify(path) }, func() {}); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *ah) Modify(path hw.Path) error {
	d := a.pd.owner
	d.hca.Lock()
	defer d.hca.Unlock()
	if err := driver.CheckAH(&a.pd.Object, a); err != nil {
		return err
	}
	to, err := d.hca.Resolve(a.Port, path)
	if err != nil {
		return err
	}
	to.PD = uint32(a.pd.num())
	vector, err := d.format.EncodeAV(&to)
	if err == nil {
		a.SetDestination(path, vector)
	}
	return err
}
