package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Datagram holds the header fields of a UD message.
type Datagram struct {
	GRH       []byte // empty if there was none
	SrcQPN    hw.QPN
	SLID      hw.LID
	SL        uint8
	VLAN      wire.VLAN
	PKeyIndex uint16 // for a GSI QP
	Imm       uint32
	HasImm    bool
	Solicited bool
}

// ReceiveDatagram delivers a UD message, and reports whether a receive was posted.
func (q *QP) ReceiveDatagram(d *Datagram, payload []byte) bool {
	if !q.BeginRecv() {
		return false
	}
	status := hw.LocalLengthError
	if hw.GRHSize+len(payload) <= q.recvCapacity() {
		if status = q.Fill(d.GRH); status == hw.Success {
			q.filled = hw.GRHSize
			status = q.Fill(payload)
		}
	}
	if status != hw.Success {
		q.FailRecv(status)
		return true
	}

	c := q.CompleteRecv(d.Solicited)
	c.SrcQPN, c.SLID, c.SL, c.PKeyIndex, c.Flags = d.SrcQPN, d.SLID, d.SL, d.PKeyIndex, format.HasRxMetadata
	metadata := q.hca.staged.lastMetadata()
	if *metadata = (format.RxMetadata{VLAN: d.VLAN}); q.offloadsChecksums() {
		metadata.Checksums = checksum.VerifyIPoIB(payload)
	}
	if len(d.GRH) > 0 {
		c.Flags |= hw.HasGRH
	}
	if d.HasImm {
		c.Flags, c.Imm = c.Flags|hw.HasImm, d.Imm
	}
	return true
}

// PutDatagram copies the payload of a UD request into its packet, and fills in
// the checksums that it asks for. It returns false if the request's memory faulted.
func (q *QP) PutDatagram(payload []byte, r *Request) bool {
	ok := r.Gather(payload, 0)
	if ok && q.offloadsChecksums() {
		checksum.FillIPoIB(payload, r.Flags)
	}
	return ok
}

func (q *QP) offloadsChecksums() bool { return q.hca.checksums && q.Kind == hw.UD }

// QKeyFor returns the Q_Key that a UD request is sent with.
func (q *QP) QKeyFor(r *Request) uint32 { return ibproto.SendQKey(r.Dest.QKey, q.Attr.QKey) }

// Origin returns the source address of the QP's datagrams.
func (q *QP) Origin() format.SourceAddress {
	if q.Attr.Port == 0 {
		return format.SourceAddress{}
	}
	port := q.Attr.Port - 1
	return format.SourceAddress{
		Port: q.hca.links[port].Info(), Framing: q.hca.ports[port].Framing,
		PKeyIndex: q.Attr.PKeyIndex, QKey: q.Attr.QKey, SendPSN: q.Attr.SendPSN,
	}
}
