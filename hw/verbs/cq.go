//go:build verbs && cgo

package verbs

import (
	"errors"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/driver"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

type cq struct {
	driver.Object
	device *device
	driver *driver.CQ
	kernel ibv.CQ
	armed  atomic.Bool
	rxe    bool
}

var errProvider = errors.New("ibv_poll_cq or ibv_req_notify_cq failed")

func (d *device) NewCQ(depth int) (hw.CQ, error) {
	c := &cq{device: d, rxe: d.isRXE()}
	if err := d.create(&c.Object, "CQ", nil, func() (func() error, error) { return c.createInKernel(depth) }); err != nil {
		return nil, err
	}
	return c, nil
}

func (c *cq) createInKernel(depth int) (release func() error, err error) {
	d := c.device
	if err := driver.CheckSize("the depth", depth, d.info.Limits.CQDepth); err != nil {
		return nil, err
	}
	if c.kernel, err = d.context.NewCQ(c.Num(), depth); err != nil {
		return nil, explainQueue(err)
	}
	reader, free, err := d.path.newCQReader(c.kernel, depth, func() { d.markLost(errProvider) })
	if err != nil {
		return nil, errors.Join(err, c.kernel.Close())
	}
	c.driver = driver.NewCQ(reader, depth, func() bool { return false })
	d.cqs.add(c.Num(), c)
	return func() error {
		d.cqs.remove(c.Num())
		c.driver.Close()
		free()
		return c.kernel.Close()
	}, nil
}

func (c *cq) Num() uint32 { return c.Serial() }

func (c *cq) Stats() hw.WorkStats { return c.driver.Stats() }

func (c *cq) Poll(dst []hw.Completion) (int, error) {
	n, err := c.driver.Poll(dst)
	if c.rxe {
		c.device.detectFailedQPs(dst[:n])
	}
	return n, err
}

func (c *cq) Arm(solicitedOnly bool) error {
	c.armed.Store(true)
	return c.driver.Arm(solicitedOnly)
}

// raiseCompletionEvent raises EventCompletion if the CQ is armed, and disarms the CQ.
func (c *cq) raiseCompletionEvent() {
	if c.armed.Swap(false) {
		c.device.raiseEvent(hw.EventCompletion, c.Num())
	}
}

// raiseIfBacklogged raises the event for completions that the driver holds in software, for
// which the kernel raises none.
func (c *cq) raiseIfBacklogged() {
	if c.driver.HasBacklog() {
		c.raiseCompletionEvent()
	}
}
