package transport

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/wire"
)

// A nakReason refines the syndrome of a fatal NAK. Between dpeng ports it replaces the
// NAK's MSN, which a failed requester does not use. A value below reasonPacketLength is
// an [hca.Violation].
type nakReason uint8

const (
	reasonPacketLength nakReason = 0x80 + iota
	reasonOpcodeSequence
	reasonWriteLength
	reasonTooManyReads
	reasonReadLength
	reasonReceiveTooShort
	reasonReceiveInaccessible
	reasonInvalidateKey
	reasonResponseOversized
)

// nakReasonMarker is the upper 16 bits of an MSN field that holds a nakReason.
const nakReasonMarker = 0xd9e900

// reject records reason for the NAK, fails an RC QP with cause, and returns the
// requester's completion status.
func (c *conn) reject(reason nakReason, cause error) hw.Status {
	c.nakReason = reason
	return c.qp.RejectRequest(cause)
}

// rejectAccess is reject for a write, read or atomic that caused violation.
func (c *conn) rejectAccess(op hw.Opcode, remote hw.Remote, length uint32, violation hca.Violation) hw.Status {
	c.nakReason = nakReason(violation)
	return c.qp.RejectAccess(op, remote, length, violation)
}

// sendFatalNAK reports to the requester that the packet psn failed with status.
func (c *conn) sendFatalNAK(psn hw.PSN, status hw.Status, reason nakReason) {
	c.port.hca.Counters.Refused++
	msn := c.msn
	if c.peerLID != 0 || c.port.hca.Framing == wire.RoCEv1 {
		msn = nakReasonMarker | uint32(reason)
	}
	c.sendACK(psn, wireutil.NewNAK(status), msn)
}

// explainNAK returns the cause in h, a fatal NAK for the oldest request. It returns nil
// if h has no nakReason: the status then lists the possible causes.
func (c *conn) explainNAK(h *wire.Header) error {
	if wireutil.StatusOf(h.Syndrome) == hw.BadResponse {
		return fmt.Errorf("the NAK for PSN %#x has the reserved syndrome %#x", h.PSN, uint8(h.Syndrome))
	}
	if h.MSN&^0xff != nakReasonMarker {
		return nil
	}
	switch reason := nakReason(h.MSN); reason {
	case reasonPacketLength:
		return fmt.Errorf("the peer's QP has an MTU other than %d: connect both QPs with the same MTU", c.mtu)
	case reasonOpcodeSequence:
		return fmt.Errorf("the peer reports an opcode sequence error at PSN %#x", h.PSN)
	case reasonWriteLength:
		return fmt.Errorf("the peer reports that the packet with PSN %#x does not match the write's length", h.PSN)
	case reasonTooManyReads:
		return fmt.Errorf("too many reads and atomics in flight: InitiatorDepth is %d, expected at most the peer's ResponderResources", c.qp.Attr.InitiatorDepth)
	case reasonReadLength:
		return errors.New("the read exceeds the peer's MaxMessageSize")
	case reasonReceiveTooShort:
		return errors.New("the message is longer than the peer's receive buffer")
	case reasonReceiveInaccessible:
		return errors.New("the peer's receive buffer has an invalid lkey, or its memory faulted")
	case reasonInvalidateKey:
		return errors.New("the key is not that of a region with RemoteInvalidate in the domain of the peer's QP")
	case reasonResponseOversized:
		return fmt.Errorf("%w: a response with the QP's MTU of %d exceeds the MTU of the path back from the peer", unix.EMSGSIZE, c.mtu)
	default:
		return hca.Violation(reason).Explain(hca.RequiredAccess(c.qp.Reread(c.qp.Oldest()).Op))
	}
}
