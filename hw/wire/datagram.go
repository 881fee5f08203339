package wire

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Datagram describes a UD send with verbs parameters, for any framing.
type Datagram struct {
	Framing   Framing
	Port      *hw.PortInfo // the sending port
	PKeyIndex int
	Path      hw.Path  // Path.Global selects whether the frame has a GRH
	Ethernet  Ethernet // RoCE only: the MAC addresses and the VLAN tag

	SrcQPN, DestQPN hw.QPN
	QKey, OwnQKey   uint32 // the work request's Q_Key, and the sending QP's
	PSN             hw.PSN
	Flags           hw.SendFlags
	HasImm          bool
	Imm             uint32
}

// Frame returns the frame for d, without a payload. Set [Frame.Payload] and call
// [Frame.Put], or pass the payload length to [Frame.PutHeaders].
func (d *Datagram) Frame() (Frame, error) {
	if d.PKeyIndex < 0 || d.PKeyIndex >= len(d.Port.PKeys) || !ibproto.IsValidPKey(d.Port.PKeys[d.PKeyIndex]) {
		return Frame{}, ErrPKeyIndex
	}
	if d.DestQPN == hw.MulticastQPN && !d.Path.Global {
		return Frame{}, ErrNoGRH
	}
	f := Frame{
		Framing: d.Framing, Ethernet: d.Ethernet,
		Header: Header{
			Opcode: UD | SendOnly, Solicited: d.Flags&hw.Solicited != 0,
			PKey: d.Port.PKeys[d.PKeyIndex], DestQPN: d.DestQPN, PSN: d.PSN,
			QKey: ibproto.SendQKey(d.QKey, d.OwnQKey), SrcQPN: d.SrcQPN,
		},
	}
	if d.HasImm {
		f.Header.Opcode, f.Header.Imm = UD|SendOnlyImm, d.Imm
	}
	if err := f.Route(d.Port, &d.Path); err != nil {
		return Frame{}, err
	}
	return f, nil
}
