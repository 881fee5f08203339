package hw

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"
)

// An Endpoint holds the values that each side of a connection sends to the other, by any
// means. It can be encoded as JSON or gob.
type Endpoint struct {
	Port      int
	LinkLayer LinkLayer
	LID       LID
	GID       GID
	GIDIndex  uint8
	MTU       MTU
	Reads     int // maximum outstanding reads and atomics, in each direction
	QPN       QPN
	PSN       PSN
}

// DefaultQKey is the Q_Key that [NewQPAttr] gives UD QPs.
const DefaultQKey = 0x11111111

// NewEndpoint returns the Endpoint of qp on port, with a random starting PSN. gidIndex is
// an index in the port's GID table, or [AnyGID].
func NewEndpoint(dev Device, qp QP, port, gidIndex int) (Endpoint, error) {
	info, err := dev.Port(port)
	if err != nil {
		return Endpoint{}, err
	}
	if gidIndex == AnyGID {
		if gidIndex, err = info.ChooseGID(netip.Addr{}); err != nil {
			return Endpoint{}, fmt.Errorf("port %d: %w", port, err)
		}
	}
	if gidIndex < 0 || gidIndex >= len(info.GIDs) {
		return Endpoint{}, fmt.Errorf("%w: GID index %d: port %d has indexes 0 to %d", ErrInvalid, gidIndex, port, len(info.GIDs)-1)
	}
	return Endpoint{
		Port:      port,
		LinkLayer: info.LinkLayer,
		LID:       info.LID,
		GID:       info.GIDs[gidIndex],
		GIDIndex:  uint8(gidIndex),
		MTU:       info.MTU,
		Reads:     dev.Info().Limits.MaxRDAtomic,
		QPN:       qp.Num(),
		PSN:       PSN(rand.Uint32N(1 << 24)), // The global source is ChaCha8, seeded by the kernel.
	}, nil
}

// PathTo returns the path from e to remote. It is global where the link layer
// demands that.
func (e Endpoint) PathTo(remote Endpoint) Path {
	return Path{
		DLID:     remote.LID,
		Global:   e.LinkLayer == Ethernet,
		GIDIndex: e.GIDIndex,
		HopLimit: DefaultHopLimit,
		DGID:     remote.GID,
	}
}

// NewQPAttr returns default attributes for a QP at local that connects to remote. The
// regions' access flags alone limit the peer's access, RNR retries are unlimited, and a
// silent peer times out after 20 seconds. A UD QP needs no remote: pass local twice.
func NewQPAttr(local, remote Endpoint) QPAttr {
	reads := min(local.Reads, remote.Reads)
	return QPAttr{
		Port:   local.Port,
		Access: RemoteWrite | RemoteRead | RemoteAtomic,
		QKey:   DefaultQKey,

		Path:               local.PathTo(remote),
		MTU:                min(local.MTU, remote.MTU),
		DestQPN:            remote.QPN,
		RecvPSN:            remote.PSN,
		ResponderResources: reads,
		RNRDelay:           80 * time.Microsecond,

		SendPSN:        local.PSN,
		InitiatorDepth: reads,
		Timeout:        2500 * time.Millisecond,
		Retries:        7,
		RNRRetries:     RNRForever,
	}
}

// Connect moves qp from RESET or INIT to RTS.
func Connect(qp QP, attr QPAttr) error {
	for _, to := range []State{StateInit, StateRTR, StateRTS} {
		if err := qp.Modify(to, attr); err != nil {
			return err
		}
	}
	return nil
}
