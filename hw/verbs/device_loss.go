//go:build verbs && cgo

package verbs

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/dpeng/dpeng/hw"
)

// presenceCheckInterval is the period of the sysfs check for device removal. Drivers that
// cannot disassociate a device from its users, such as rxe, raise no event on removal: they
// wait until the users close the device.
const presenceCheckInterval = 500 * time.Millisecond

var errRemoved = errors.New("it was removed")

// markLost records the loss of the device. It does not block, and may be called with any lock
// held.
func (d *device) markLost(cause error) {
	d.cancelLifetime(fmt.Errorf("%w: %s is lost because %w: close and reopen it", hw.ErrNoDevice, d.info.Name, cause))
}

func (d *device) isLost() bool { return errors.Is(context.Cause(d.lifetime), hw.ErrNoDevice) }

// ignoreIfLost returns err, the result of destroying an object, or nil if the device is lost.
func (d *device) ignoreIfLost(err error) error {
	if errors.Is(err, syscall.EIO) { // The kernel returns only EIO after it has disassociated a device.
		d.markLost(errRemoved)
		return nil
	}
	if d.isLost() {
		return nil
	}
	return err
}

func (d *device) checkPresence() {
	if !d.sysfs.Present() {
		d.markLost(errRemoved)
	}
}

func (d *device) watchForLoss() {
	ticker := time.NewTicker(presenceCheckInterval)
	defer ticker.Stop()
	for d.lifetime.Err() == nil {
		select {
		case <-d.lifetime.Done():
		case <-ticker.C:
			d.checkPresence()
		}
	}
	if d.isLost() {
		d.flushAfterLoss(context.Cause(d.lifetime))
		d.cm.terminateAll(context.Cause(d.lifetime))
	}
}

// flushAfterLoss completes every outstanding request in software. The CQ rings are never read
// again, so no request completes twice.
func (d *device) flushAfterLoss(cause error) {
	d.logger.Error("device lost", "error", cause)
	d.objects.Lock()
	defer d.objects.Unlock()
	qps, cqs := d.qps.all(), d.cqs.all()
	for _, q := range qps {
		q.stopping.Store(true)
		q.forceErrorState()
	}
	for _, c := range cqs {
		c.driver.DetachRing()
	}
	for _, q := range qps {
		q.driver.FlushAfterDeviceLoss(cause)
		d.raiseEvent(hw.EventQPFatal, uint32(q.num))
	}
	for _, c := range cqs {
		c.raiseIfBacklogged()
	}
	for num := range d.ports {
		d.raiseEvent(hw.EventPortDown, uint32(num+1))
	}
}
