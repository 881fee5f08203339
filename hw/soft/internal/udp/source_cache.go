package udp

import (
	"encoding/binary"
	"net/netip"

	"github.com/dpeng/dpeng/hw/internal/icrc"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
)

// A sourceState caches the ICRC state of one source address, and predicts its IPv4 IDs.
type sourceState struct {
	source       netip.AddrPort
	flow         icrc.Flow
	lastID       uint16
	incrementsID bool // the last datagram's first ID was not 0
}

// predictID returns the likely IPv4 ID of the first packet of the next datagram.
func (p *sourceState) predictID() uint16 {
	if p.incrementsID {
		return p.lastID + 1
	}
	return 0
}

const sourceCacheBits = 8

// A sourceCache is direct-mapped, so its size is fixed for any number of sources.
type sourceCache [1 << sourceCacheBits]sourceState

func (c *sourceCache) find(source, local netip.AddrPort) *sourceState {
	const goldenRatio = 0x9e3779b97f4a7c15
	addr := source.Addr().As16()
	p := &c[(binary.BigEndian.Uint64(addr[8:])<<16|uint64(source.Port()))*goldenRatio>>(64-sourceCacheBits)]
	if p.source != source {
		*p = sourceState{source: source, flow: wireutil.NewUDPFlow(source, local)}
	}
	return p
}
