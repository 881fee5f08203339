//go:build verbs && cgo

package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"sync"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
)

var _ hw.Connector = (*device)(nil)

// A connector holds a device's RDMA-CM IDs. One goroutine reads the events of all IDs.
type connector struct {
	// mu guards the connector and the state of its handshakes and listeners. It is held for
	// every call into librdmacm; none of those calls waits for a peer. port.mu may be acquired
	// under mu. Application callbacks and QP transitions run without it.
	mu      sync.Mutex
	channel ibv.Channel
	watcher *watcher // nil until the first ID is created
	owners  map[ibv.ID]idOwner
}

// An idOwner is the handshake or listener that receives the events of an ID.
type idOwner interface {
	// handleEvent is called with connector.mu held. callback, if not nil, runs after the
	// unlock.
	handleEvent(*ibv.CMEvent) (callback func())
	// terminate is like handleEvent, for the loss or closing of the device.
	terminate(cause error) (callback func())
}

// newID returns an ID whose events go to o. The caller holds connector.mu.
func (d *device) newID(o idOwner) (id ibv.ID, err error) {
	c := &d.cm
	if err := d.err(); err != nil {
		return id, err
	}
	if c.watcher == nil {
		if c.channel, err = ibv.NewChannel(); err != nil {
			return id, cmp.Or(checkDeviceNode("rdma_cm", "rdma_ucm"), err)
		}
		if c.watcher, err = startWatcher(c.channel.FD(), c.readEvents); err != nil {
			c.channel.Close()
			return id, err
		}
		c.owners = map[ibv.ID]idOwner{}
	}
	if id, err = c.channel.NewID(); err == nil {
		c.owners[id] = o
	}
	return id, err
}

// destroyID destroys *id and zeroes it, unless it is already zero. The caller holds c.mu.
func (c *connector) destroyID(id *ibv.ID) {
	if *id != (ibv.ID{}) {
		delete(c.owners, *id)
		id.Close()
		*id = ibv.ID{}
	}
}

func (c *connector) readEvents() {
	for {
		var callback func()
		c.mu.Lock()
		event, ok := c.channel.Next()
		if ok {
			callback = c.owners[cmp.Or(event.Listener, event.ID)].handleEvent(&event)
		}
		c.mu.Unlock()
		if !ok {
			return
		}
		if callback != nil {
			callback()
		}
	}
}

// terminateAll terminates every connection and listener with cause.
func (c *connector) terminateAll(cause error) {
	var callbacks []func()
	c.mu.Lock()
	for _, o := range c.owners {
		if callback := o.terminate(cause); callback != nil {
			callbacks = append(callbacks, callback)
		}
	}
	c.mu.Unlock()
	for _, callback := range callbacks {
		callback()
	}
}

// close releases the event channel. The caller has marked the device closed, so newID fails.
func (c *connector) close() {
	c.mu.Lock()
	w := c.watcher
	c.watcher = nil
	c.mu.Unlock()
	if w == nil {
		return
	}
	w.stop()
	c.terminateAll(errCMClosed)
	c.channel.Close()
}

var errCMClosed = fmt.Errorf("connection manager: %w", hw.ErrClosed)

// errorFromEvent returns the error that e reports, or nil if e is not an error event.
func (d *device) errorFromEvent(e *ibv.CMEvent) error {
	switch e.Kind {
	case ibv.AddrError:
		return fmt.Errorf("%w: no RDMA device has a route to the address, or neighbor resolution failed: %w", hw.ErrUnreachable, e.Errno())
	case ibv.RouteError:
		return fmt.Errorf("%w: path resolution failed: %w", hw.ErrUnreachable, e.Errno())
	case ibv.Unreachable:
		return hw.ErrTimeout
	case ibv.ConnectError:
		return errors.Join(hw.ErrTimeout, e.Errno())
	case ibv.Rejected:
		return &hw.RejectError{Reason: hw.RejectReason(e.Status), PrivateData: e.Peer.PrivateData}
	case ibv.Disconnected:
		return hw.ErrDisconnected
	case ibv.DeviceRemoval:
		if e.ID.RouteInfo().Device == d.info.Name {
			d.markLost(errRemoved)
		}
		return cmp.Or(d.err(), hw.ErrUnreachable)
	default:
		return nil
	}
}
