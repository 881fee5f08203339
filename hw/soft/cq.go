package soft

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/ring"
)

type cq struct {
	driver.Object
	owner  *device
	driver *driver.CQ
	device *hca.CQ
}

func (d *device) NewCQ(depth int) (hw.CQ, error) {
	c := &cq{owner: d}
	if err := d.objects.Create(&c.Object, "CQ", nil, func() (func() error, error) { return c.build(depth) }); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *cq) build(depth int) (release func() error, err error) {
	d, limits := c.owner, hca.Limits
	if err := driver.CheckSize("the depth", depth, limits.CQDepth); err != nil {
		return nil, err
	}
	if len(d.cqs) >= limits.CQs {
		return nil, fmt.Errorf("%w: the device supports at most %d CQs", hw.ErrLimit, limits.CQs)
	}
	r := format.Ring{Geometry: d.format.CQGeometry(depth), Num: c.Num()}
	block, err := d.newRings(&r)
	if err != nil {
		return nil, err
	}
	c.device = d.hca.NewCQ(r.Num, d.format.CQWriter(r))
	r.Doorbell = ring.NewSoftwareDoorbell(c.device.Doorbell)
	c.driver = driver.NewCQ(d.format.CQReader(r), depth, d.hca.Progress)

	d.hca.Lock()
	defer d.hca.Unlock()
	d.cqs[r.Num] = c
	return func() error {
		c.driver.Close()
		d.hca.Lock()
		delete(d.cqs, r.Num)
		d.hca.Unlock()
		d.arena.Free(block)
		return nil
	}, nil
}

func (c *cq) Num() uint32                  { return c.Serial() }
func (c *cq) Stats() hw.WorkStats          { return c.driver.Stats() }
func (c *cq) Arm(solicitedOnly bool) error { return c.driver.Arm(solicitedOnly) }

func (c *cq) Poll(dst []hw.Completion) (int, error) { return c.driver.Poll(dst) }
