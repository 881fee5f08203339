package transport

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/wire"
)

// A DeliveryError is the local kernel's or an ICMP message's report that a packet was
// not delivered.
type DeliveryError struct {
	Errno      unix.Errno
	SGID, DGID hw.GID
	// UDPPort is the packet's destination port, or 0 for RoCEv1.
	UDPPort uint16
	// Reporter is the source of the ICMP message. It is invalid for a local error.
	Reporter netip.Addr
	// Interface is the name of the port's interface.
	Interface string
	// MTU is the link MTU that the packet exceeded, if Errno is EMSGSIZE.
	MTU int
}

func (e DeliveryError) Unwrap() error { return e.Errno }

func (e DeliveryError) Error() string {
	var text string
	switch isICMP := e.Reporter.IsValid(); {
	case isICMP && e.Errno == unix.EMSGSIZE:
		text = fmt.Sprintf("%v reports that the packet exceeds its next hop's MTU of %d", e.Reporter, e.MTU)
	case isICMP && e.Errno == unix.ECONNREFUSED:
		text = fmt.Sprintf("%v reports that UDP port %d is closed", e.Reporter, e.UDPPort)
	case isICMP && e.Errno == unix.EACCES:
		text = fmt.Sprintf("a firewall at %v rejects the packets", e.Reporter)
	case isICMP:
		text = fmt.Sprintf("%v reports that %v is unreachable", e.Reporter, wire.AddrOf(e.DGID))
	case e.Errno == unix.EMSGSIZE:
		text = fmt.Sprintf("the packet exceeds the local interface's MTU of %d", e.MTU)
	case e.Errno == unix.EPERM || e.Errno == unix.EACCES:
		text = "this host's firewall rejects the packets"
	case e.Errno == unix.ENETDOWN || e.Errno == unix.ENXIO || e.Errno == unix.ENODEV:
		text = "the port's link is down"
	case e.Errno == unix.ENETUNREACH || e.Errno == unix.EHOSTUNREACH:
		text = fmt.Sprintf("this host has no route from %v to %v", wire.AddrOf(e.SGID), wire.AddrOf(e.DGID))
	case e.Errno == unix.EADDRNOTAVAIL:
		text = fmt.Sprintf("%s no longer has the address %v", e.Interface, wire.AddrOf(e.SGID))
	default:
		text = fmt.Sprintf("the kernel dropped packets for %s", e.Interface)
	}
	return fmt.Sprintf("%s (%v)", text, e.Errno)
}

// A timedError is the latest DeliveryError of its kind. at is 0 if there was none.
type timedError struct {
	err DeliveryError
	at  time.Duration
}

// diagnostics holds what an RC QP has learned about why its packets are not acknowledged.
type diagnostics struct {
	oversizedRequest, oversizedResponse *oversizedPacket // nil until the first EMSGSIZE

	hasPSNMismatch  bool
	peerExpectedPSN hw.PSN
}

// A quotedBTH is the part of a sent packet's BTH that an ICMP error or a reset is
// validated by.
type quotedBTH struct {
	opcode  wire.Opcode
	destQPN hw.QPN
	psn     hw.PSN
}

// parseQuotedBTH needs only the BTH, unlike [wire.Header.Peek].
func parseQuotedBTH(packet []byte) (bth quotedBTH, ok bool) {
	if len(packet) < wire.BTHSize {
		return bth, false
	}
	const mask24 = 1<<24 - 1
	return quotedBTH{
		opcode:  wire.Opcode(packet[0]),
		destQPN: hw.QPN(binary.BigEndian.Uint32(packet[4:]) & mask24),
		psn:     hw.PSN(binary.BigEndian.Uint32(packet[8:]) & mask24),
	}, true
}

func isRCRequest(opcode wire.Opcode) bool {
	return wireutil.KindOf(opcode) == wireutil.KindRequest && wireutil.ServiceOf(opcode) == hw.RC
}

// handleDeliveryError records err for the RC QPs that it concerns. The medium may call it
// while a packet is being built, so it neither sends nor fails a QP: timers do that.
func (p *Port) handleDeliveryError(err DeliveryError, packet []byte) {
	peer := p.peers[peerAddress{err.DGID, err.UDPPort}]
	bth, ok := parseQuotedBTH(packet)
	if peer == nil || !ok {
		return
	}
	now, c := p.time(), peer.findSender(err.SGID, bth)
	switch {
	case err.Errno == unix.ECONNREFUSED && c == nil:
		peer.startUnconfirmedProbe()
	case err.Errno == unix.ECONNREFUSED:
		peer.lastError = timedError{err, now}
		peer.confirmPortClosed(err)
	case c == nil:
		if err.Errno == unix.EMSGSIZE && wireutil.KindOf(bth.opcode) == wireutil.KindReadResponse {
			for _, c := range peer.conns[bth.destQPN] {
				c.recordOversizedResponse(err, bth.psn, now)
			}
		}
	case err.Errno == unix.EMSGSIZE: // QPs to one peer may have different MTUs.
		c.recordOversizedRequest(err, bth.psn, now)
	default: // ICMP is rate-limited, so one QP's error counts for all.
		peer.lastError = timedError{err, now}
	}
}

// recordLinkState records that the link is down, which the kernel does not always report
// to a sender.
func (c *conn) recordLinkState(now time.Duration) {
	if c.port.medium.Info().State != hw.PortActive {
		c.peer.lastError = timedError{DeliveryError{Errno: unix.ENETDOWN}, now}
	}
}

// recordPSNMismatch records the PSN that the peer expects, from h, a response whose index is
// outside the window. After the first valid ACK, such a response is merely stale.
func (c *conn) recordPSNMismatch(h *wire.Header, index packetIndex) {
	if c.unacked > 0 || h.Opcode != wire.Acknowledge {
		return
	}
	if wireutil.IsACK(h.Syndrome) {
		index++
	}
	c.hasPSNMismatch, c.peerExpectedPSN = index != 0, c.psnOf(index)
}

// explainTimeout returns the cause of RetryExceeded: the time without progress, and the
// last error in that time.
func (c *conn) explainTimeout(now time.Duration) error {
	attr := &c.qp.Attr
	timeout := fmt.Errorf("%w: no acknowledgement of PSN %#x for %v (Timeout %v, Retries %d)",
		hw.ErrTimeout, c.psnOf(c.unacked), (now - c.progressAt).Round(time.Millisecond), attr.Timeout, attr.Retries)
	switch last, oversized := c.peer.lastError, c.oversizedRequest; {
	case oversized != nil && oversized.at >= max(c.progressAt, min(last.at, c.rtoStart)):
		return fmt.Errorf("%w: %w", timeout, c.explainOversized(oversized))
	case c.hasPSNMismatch && c.unacked == 0:
		return fmt.Errorf("%w: PSN sequence error: the peer expects PSN %#x: set its RecvPSN to this QP's SendPSN", timeout, c.peerExpectedPSN)
	case last.at >= c.progressAt:
		return fmt.Errorf("%w: last error, %v ago: %w", timeout, (now - last.at).Round(time.Millisecond), last.err)
	}
	return timeout
}
