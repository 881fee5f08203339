//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type srq struct {
	driver.Object
	device *device
	driver *driver.SRQ
	kernel ibv.SRQ
}

func (p *pd) NewSRQ(cfg hw.SRQConfig) (hw.SRQ, error) {
	s := &srq{device: p.device}
	if err := p.device.create(&s.Object, "SRQ", []*driver.Object{&p.Object}, func() (func() error, error) { return s.createInKernel(p, cfg.WithDefaults()) }); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *srq) createInKernel(p *pd, cfg hw.SRQConfig) (release func() error, err error) {
	d := s.device
	if err := cmp.Or(d.requireCaps(hw.CapSRQ), driver.CheckSRQConfig(cfg, d.info.Limits)); err != nil {
		return nil, err
	}
	if s.kernel, err = p.kernel.NewSRQ(s.Num(), cfg); err != nil {
		return nil, explainQueue(err)
	}
	writer, slots, free, err := d.path.newSRQWriter(s.kernel, cfg)
	if err != nil {
		return nil, errors.Join(err, s.kernel.Close())
	}
	s.driver = driver.NewSRQ(writer, slots, cfg)
	return func() error {
		s.driver.Close()
		free()
		return s.kernel.Close()
	}, nil
}

func (d *device) requireCaps(caps hw.Caps) error {
	if !d.info.Caps.Has(caps) {
		return fmt.Errorf("%w: %s lacks the capability %v", hw.ErrInvalid, d.info.Name, caps)
	}
	return nil
}

func (s *srq) Num() uint32                           { return s.Serial() }
func (s *srq) PostRecv(wrs []hw.RecvWR) (int, error) { return s.driver.PostRecv(wrs) }

func (s *srq) Arm(limit int) error {
	return s.RunIfOpen(func() error {
		if err := cmp.Or(s.device.err(), s.driver.CheckLimit(limit)); err != nil {
			return err
		}
		return s.kernel.Arm(limit)
	})
}
