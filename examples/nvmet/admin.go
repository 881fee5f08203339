package main

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"
)

const (
	identifySize = 4096
	firmware     = "1"
)

// executeAdmin executes an admin command.
func (q *queue) executeAdmin(ctrl *controller, c *command) status {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ctrl.state&stateReady == 0 {
		return sequenceError
	}
	switch c.opcode() {
	case opIdentify:
		return q.identify(ctrl, c)
	case opGetLogPage:
		return q.getLogPage(ctrl, c)
	case opGetFeatures, opSetFeatures:
		return q.executeFeatures(ctrl, c)
	case opKeepAlive:
		q.resetKeepAlive(ctrl, ctrl.keepAlive)
		return success
	case opAbort:
		c.result = 1 // The command was not aborted.
		return success
	case opAsyncEvent:
		if ctrl.eventPending {
			return asyncEventLimit
		}
		ctrl.eventPending = true
		return pending
	default:
		return invalidOpcode
	}
}

// prepareResponsePage zeroes and returns c.data. ok is false unless its length is size.
func (c *command) prepareResponsePage(size uint64) (page []byte, ok bool) {
	clear(c.data)
	c.returnsData = uint64(len(c.data)) == size
	return c.data, c.returnsData
}

func (q *queue) identify(ctrl *controller, c *command) status {
	const ofNamespace, ofController, activeList, descriptors = 0, 1, 2, 3
	page, ok := c.prepareResponsePage(identifySize)
	identity := sha256.Sum256([]byte(q.nqn)) // It must be stable across restarts.
	switch cns := c.sqe[40]; {
	case !ok:
		return badSGLLength
	case cns == ofController:
		q.fillIdentifyController(ctrl, page, hex.EncodeToString(identity[16:26]))
	case cns > descriptors || ctrl.discovery:
		return invalidField
	case cns == activeList && c.namespace() < allNamespaces-1:
		if c.namespace() < namespaceID {
			le.PutUint32(page, namespaceID)
		}
	case c.namespace() != namespaceID:
		return invalidNS
	case cns == ofNamespace:
		le.PutUint64(page[0:], q.volume.blocks)  // NSZE
		le.PutUint64(page[8:], q.volume.blocks)  // NCAP
		le.PutUint64(page[16:], q.volume.blocks) // NUSE
		page[30] = 1                             // NMIC: controllers share it
		page[130] = blockShift                   // LBAF0
	case cns == descriptors:
		const uuidType, uuidSize = 3, 16
		identity[6], identity[8] = identity[6]&0x0f|0x80, identity[8]&0x3f|0x80 // a UUID of version 8
		page[0], page[1] = uuidType, uuidSize
		copy(page[4:], identity[:uuidSize])
	}
	return success
}

// fillIdentifyController fills in the Identify Controller page.
func (q *queue) fillIdentifyController(ctrl *controller, page []byte, serial string) {
	putPadded(page[4:24], serial)
	putPadded(page[24:64], "dpeng nvmet")
	putPadded(page[64:72], firmware)
	page[77] = transferLog
	le.PutUint16(page[78:], ctrl.id)
	le.PutUint32(page[80:], version)
	page[261] = 1 << 2                     // LPA: Get Log Page supports offsets
	le.PutUint16(page[320:], 1)            // KAS: keep-alive in steps of 100 ms
	le.PutUint16(page[514:], maxQueueSize) // MAXCMD
	le.PutUint32(page[536:], 1|1<<2|1<<20) // SGLS: keyed, and offsets into the capsule
	if ctrl.discovery {
		copy(page[768:], discoveryNQN)
		return
	}
	page[76] = 1 << 1                 // CMIC: there are several controllers
	page[260] = 1<<1 | 1              // FRMW: one slot, read-only
	page[512], page[513] = 0x66, 0x44 // SQES, CQES
	le.PutUint32(page[516:], 1)       // NN
	page[525] = 1                     // VWC: writes need a flush
	copy(page[768:], q.nqn)
	le.PutUint32(page[1792:], (sqeSize+capsuleData)/16) // IOCCSZ
	le.PutUint32(page[1796:], cqeSize/16)               // IORCSZ
	page[1803] = 1                                      // MSDBD
}

func (q *queue) getLogPage(ctrl *controller, c *command) status {
	const errorLog, healthLog, firmwareLog, discoveryLog = 0x01, 0x02, 0x03, 0x70
	var log []byte
	switch id := c.sqe[40]; {
	case ctrl.discovery != (id == discoveryLog):
		return invalidLogPage
	case id == discoveryLog:
		log = q.discoveryLog(ctrl.host)
	case id == errorLog:
		log = make([]byte, 64)
	case id == healthLog:
		log = q.volume.healthLog()
	case id == firmwareLog:
		log = make([]byte, 512)
		log[0] = 1
		putPadded(log[8:16], firmware)
	default:
		return invalidLogPage
	}
	dwords, offset := uint64(le.Uint32(c.sqe[42:]))+1, c.qword(12)
	page, ok := c.prepareResponsePage(4 * dwords)
	switch {
	case !ok:
		return badSGLLength
	case offset%4 != 0 || offset > uint64(len(log)):
		return invalidField
	}
	copy(page, log[offset:])
	return success
}

// discoveryLog returns the discovery log page. If host is allowed, the page lists the
// subsystem at this connection's local address.
func (q *queue) discoveryLog(host string) []byte {
	const rdma, ipv4, ipv6, subsystem, connected, anyProvider, rdmaCM = 1, 1, 2, 2, 1, 1, 1
	log := make([]byte, 2048)
	header, entry := log[:1024], log[1024:]
	if !q.allows(host) {
		return header
	}
	le.PutUint64(header[0:], 1) // generation
	le.PutUint64(header[8:], 1) // records

	local := q.conn.LocalAddr()
	if entry[0], entry[1], entry[2] = rdma, ipv4, subsystem; local.Addr().Is6() {
		entry[1] = ipv6
	}
	le.PutUint16(entry[4:], 1) // the port's ID
	le.PutUint16(entry[6:], anyController)
	le.PutUint16(entry[8:], maxQueueSize)
	putPadded(entry[32:64], strconv.Itoa(int(local.Port())))
	copy(entry[256:], q.nqn)
	putPadded(entry[512:768], local.Addr().WithZone("").String())
	entry[768], entry[769], entry[770] = connected, anyProvider, rdmaCM
	return log
}

// executeFeatures executes Get Features or Set Features.
func (q *queue) executeFeatures(ctrl *controller, c *command) status {
	const (
		arbitration, power, temperature, recovery, atomicity = 0x01, 0x02, 0x04, 0x05, 0x0a
		writeCache, queueCount, events, keepAliveTimer       = 0x06, 0x07, 0x0b, 0x0f
	)
	set, value := c.opcode() == opSetFeatures, c.dword(11)
	switch id := c.sqe[40]; {
	case set && c.dword(10)>>31 != 0:
		return notSaveable
	case id == keepAliveTimer:
		if set {
			q.resetKeepAlive(ctrl, value)
		}
		c.result = uint64(ctrl.keepAlive)
	case id == events:
		if set {
			ctrl.events = value
		}
		c.result = uint64(ctrl.events)
	case ctrl.discovery:
		return invalidField
	case id == writeCache && set:
		ctrl.writeThrough.Store(value&1 == 0)
	case id == writeCache:
		if !ctrl.writeThrough.Load() {
			c.result = 1
		}
	case id == queueCount:
		if set { // Both counts are zero-based.
			if len(ctrl.queues) > 0 {
				return sequenceError
			} else if uint16(value) == 0xffff || value>>16 == 0xffff {
				return invalidField
			}
			ctrl.ioQueues = min(uint16(value)+1, uint16(value>>16)+1, maxIOQueues)
		}
		c.result = uint64(ctrl.ioQueues-1) * 0x10001
	case id != arbitration && id != power && id != temperature && id != recovery && id != atomicity:
		return invalidField
	case set:
		return notChangeable
	}
	return success
}
