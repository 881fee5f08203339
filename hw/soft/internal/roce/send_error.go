package roce

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

// logInterval is the minimum time between two log entries about undelivered packets.
const logInterval = 5 * time.Second

// SetErrorHandler implements [transport.Medium].
func (p *Port) SetErrorHandler(handle func(transport.DeliveryError, []byte)) { p.HandleError = handle }

// ReportSendError counts a packet that the kernel rejected, passes it to HandleError, and
// logs errno at most once per logInterval. mtu is the link's MTU, for EMSGSIZE.
func (p *Port) ReportSendError(e *wire.Envelope, packet []byte, errno unix.Errno, mtu int) {
	p.Counters.SendFailed++
	err := transport.DeliveryError{Errno: errno, SGID: e.GRH.SGID, DGID: e.GRH.DGID, Interface: p.Interface.Name, MTU: mtu}
	if e.Framing == wire.RoCEv2 {
		err.UDPPort = e.UDP.DstPort
	}
	// A send fails with ECONNREFUSED only because of an ICMP error for an earlier packet.
	if errno != unix.ECONNREFUSED {
		p.HandleError(err, packet)
	}
	p.LogDeliveryError(err)
}

// LogDeliveryError logs err, at most once per logInterval.
func (p *Port) LogDeliveryError(err transport.DeliveryError) {
	if now := p.Now(); now >= p.nextLogTime {
		p.nextLogTime = now + logInterval
		p.Logger.Warn("packets not sent", "port", p.Num, "interface", err.Interface, "to", wire.AddrOf(err.DGID),
			"error", err.Error(), "fix", suggestFix(err.Errno), "total", p.Counters.SendFailed)
	}
}

func suggestFix(errno unix.Errno) string {
	switch errno {
	case unix.EMSGSIZE:
		return fmt.Sprintf("lower the QP's MTU, or raise the MTU of every interface on the path to %d bytes more than that", wireutil.RoCEOverhead)
	case unix.EAGAIN, unix.ENOBUFS:
		return "the link is slower than the sender or drops the frames: check the MTU of both hosts, and raise net.core.wmem_max"
	case unix.ENETDOWN, unix.ENXIO, unix.ENODEV:
		return "bring the interface up"
	case unix.EADDRNOTAVAIL:
		return "add the address to the interface again"
	case unix.EPERM, unix.EACCES:
		return "allow the packets in this host's firewall"
	default:
		return "open the device on an address that has a route to the peer (see `ip route get`); loopback reaches only this host"
	}
}
