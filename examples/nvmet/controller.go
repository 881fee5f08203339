package main

import (
	"context"
	"time"

	"go.uber.org/atomic"
)

// A controller is one host's association: an admin queue and its I/O queues. It is deleted
// when the admin queue closes. target.mu guards queues and the fields after it.
type controller struct {
	id           uint16
	host         string
	discovery    bool
	writeThrough atomic.Bool // the host has disabled the write cache

	queues       map[uint16]*queue // the I/O queues, by ID
	ioQueues     uint16            // the number of I/O queues allowed
	config       uint32            // CC
	state        uint32            // CSTS
	keepAlive    uint32            // timeout in milliseconds; 0 disables it
	events       uint32            // the asynchronous events enabled by the host; none is ever sent
	eventPending bool
}

// The property offsets and bits.
const (
	propertyCAP, propertyVS, propertyCC, propertyCSTS = 0x00, 0x08, 0x14, 0x1c

	// MQES, contiguous queues, ready within 15 s, the NVM command set.
	capabilities = (maxQueueSize - 1) | 1<<16 | 30<<24 | 1<<37

	configEnable, configShutdown          = 1 << 0, 3 << 14
	stateReady, stateFatal, stateShutDown = 1 << 0, 1 << 1, 2 << 2
)

// dispatch executes a command. It may block.
func (q *queue) dispatch(c *command) status {
	ctrl, fabrics := q.controller.Load(), c.opcode() == opFabrics
	switch {
	case fabrics && c.fabricsType() == fabricsConnect:
		return q.connect(c)
	case ctrl == nil:
		return sequenceError
	case fabrics && q.id == 0 && c.fabricsType() == fabricsGet:
		return q.getProperty(ctrl, c)
	case fabrics && q.id == 0 && c.fabricsType() == fabricsSet:
		return q.setProperty(ctrl, c)
	case fabrics:
		return invalidOpcode
	case q.id == 0:
		return q.executeAdmin(ctrl, c)
	default:
		return q.executeIO(ctrl, c)
	}
}

// rejectConnectField sets the result of a Connect to the offset of its invalid field.
func (c *command) rejectConnectField(inData bool, offset uint64) status {
	if c.result = offset; inData {
		c.result |= 1 << 16
	}
	return connectInvalid
}

func (q *queue) connect(c *command) status {
	const dataSize, controllerOffset, subsystemOffset, hostOffset, queueIDOffset, queueSizeOffset = 1024, 16, 256, 512, 42, 44
	switch {
	case len(c.data) != dataSize:
		return badSGLLength
	case le.Uint16(c.sqe[40:]) != 0:
		return connectFormat
	}
	id, subsystem, host := le.Uint16(c.data[controllerOffset:]), parseString(c.data[subsystemOffset:hostOffset]), parseString(c.data[hostOffset:][:256])
	size, discovery := uint32(le.Uint16(c.sqe[queueSizeOffset:]))+1, subsystem == discoveryNQN
	switch {
	case le.Uint16(c.sqe[queueIDOffset:]) != q.id || discovery && q.id != 0:
		return c.rejectConnectField(false, queueIDOffset)
	case size < 2 || size > q.size.Load():
		return c.rejectConnectField(false, queueSizeOffset)
	case !discovery && subsystem != q.nqn:
		return c.rejectConnectField(true, subsystemOffset)
	case !discovery && !q.allows(host):
		q.log.Warn("host not allowed", "host", host, "peer", q.conn.RemoteAddr())
		return connectBadHost
	case !discovery && q.id == 0:
		q.volume.waitForWrites() // A reconnecting host may reissue writes that timed out.
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	ctrl := q.controllers[id]
	switch {
	case q.controller.Load() != nil:
		return sequenceError
	case q.id == 0 && id == anyController:
		ctrl = q.newController(host, discovery)
		q.resetKeepAlive(ctrl, c.dword(12))
	case q.id == 0 || ctrl == nil || ctrl.discovery:
		return c.rejectConnectField(true, controllerOffset)
	case ctrl.host != host:
		return c.rejectConnectField(true, hostOffset)
	case ctrl.state != stateReady || ctrl.queues[q.id] != nil && ctrl.queues[q.id].ctx.Err() == nil:
		return sequenceError
	case q.id > ctrl.ioQueues:
		return c.rejectConnectField(false, queueIDOffset)
	default:
		ctrl.queues[q.id] = q
		q.timer.Stop()
	}
	q.size.Store(size)
	q.controller.Store(ctrl)
	c.result = uint64(ctrl.id)
	return success
}

// newController creates a controller with q as its admin queue. The caller holds q.mu.
func (q *queue) newController(host string, discovery bool) *controller {
	const lastValidID = 0xffef
	for inUse := true; inUse; inUse = q.controllers[q.lastID] != nil {
		q.lastID = q.lastID%lastValidID + 1
	}
	ctrl := &controller{id: q.lastID, host: host, discovery: discovery, queues: map[uint16]*queue{}, ioQueues: maxIOQueues}
	q.controllers[ctrl.id] = ctrl
	q.log.Info("controller created", "id", ctrl.id, "host", host, "peer", q.conn.RemoteAddr(), "discovery", discovery)
	context.AfterFunc(q.ctx, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		ctrl.reset()
		delete(q.controllers, ctrl.id)
	})
	return ctrl
}

func (ctrl *controller) reset() {
	for _, q := range ctrl.queues {
		q.cancel(nil)
	}
	clear(ctrl.queues)
	ctrl.state, ctrl.eventPending = 0, false
}

// resetKeepAlive restarts the keep-alive timer with 1.5 times ms milliseconds.
func (q *queue) resetKeepAlive(ctrl *controller, ms uint32) {
	if ctrl.keepAlive = ms; ms == 0 {
		q.timer.Stop()
	} else {
		q.timer.Reset(time.Duration(ms) * time.Millisecond * 3 / 2)
	}
}

func (q *queue) getProperty(ctrl *controller, c *command) status {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch offset, wide := c.dword(11), c.sqe[40]&7; {
	case offset == propertyCAP && wide == 1:
		c.result = capabilities
	case offset == propertyVS && wide == 0:
		c.result = version
	case offset == propertyCC && wide == 0:
		c.result = uint64(ctrl.config)
	case offset == propertyCSTS && wide == 0:
		c.result = uint64(ctrl.state)
	default:
		return invalidField
	}
	return success
}

func (q *queue) setProperty(ctrl *controller, c *command) status {
	if c.dword(11) != propertyCC || c.sqe[40]&7 != 0 {
		return invalidField
	}
	config, shutdown := c.dword(12), uint32(0)
	if config&configShutdown != 0 {
		if shutdown = stateShutDown; !ctrl.discovery && q.volume.flush() != success {
			shutdown |= stateFatal
		}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if config&configEnable == 0 {
		ctrl.reset()
	}
	ctrl.config, ctrl.state = config, config&configEnable|shutdown
	return success
}
