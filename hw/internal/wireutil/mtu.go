package wireutil

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
)

// RoCEOverhead is the number of bytes by which an interface MTU must exceed the RDMA MTU.
// It equals Linux's value, which includes 4 bytes for an XRC header, so that both
// endpoints of a link compute the same MTU.
const RoCEOverhead = hw.GRHSize + wire.UDPSize + wire.MaxHeaderSize + 4 + wire.ICRCSize

// ActiveMTU returns the largest RDMA MTU that fits the Ethernet MTU interfaceMTU, or false
// if none does.
func ActiveMTU(interfaceMTU int) (hw.MTU, bool) {
	for mtu := hw.MTU(wire.MaxPayloadSize); mtu.Valid(); mtu /= 2 {
		if int(mtu)+RoCEOverhead <= interfaceMTU {
			return mtu, true
		}
	}
	return 0, false
}
