package soft

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
)

type srq struct {
	driver.Object
	owner  *device
	config hw.SRQConfig
	driver *driver.SRQ
	device *hca.SRQ
}

func (p *pd) NewSRQ(cfg hw.SRQConfig) (hw.SRQ, error) {
	s := &srq{owner: p.owner, config: cfg.WithDefaults()}
	if err := p.owner.objects.Create(&s.Object, "SRQ", []*driver.Object{&p.Object}, func() (func() error, error) { return s.build(p) }); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *srq) build(p *pd) (release func() error, err error) {
	d, cfg := s.owner, s.config
	if err := driver.CheckSRQConfig(cfg, hca.Limits); err != nil {
		return nil, err
	}
	r := format.Ring{Geometry: d.format.SRQGeometry(cfg.Depth, cfg.SGEs), Num: s.Num()}
	block, err := d.newRings(&r)
	if err != nil {
		return nil, err
	}
	s.driver = driver.NewSRQ(d.format.SRQWriter(r), r.Slots, cfg)
	s.device = &hca.SRQ{Num: r.Num, PD: p.num(), Reader: d.format.SRQReader(r)}
	return func() error {
		s.driver.Close()
		d.arena.Free(block)
		return nil
	}, nil
}

func (s *srq) Num() uint32                           { return s.Serial() }
func (s *srq) PostRecv(wrs []hw.RecvWR) (int, error) { return s.driver.PostRecv(wrs) }

func (s *srq) Arm(limit int) error {
	return s.RunIfOpen(func() error {
		if err := s.driver.CheckLimit(limit); err != nil {
			return err
		}
		s.owner.hca.Lock()
		defer s.owner.hca.Unlock()
		s.device.Limit = limit
		return nil
	})
}
