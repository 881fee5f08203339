package main

import (
	"encoding"
	"fmt"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/hw/wire/capture"
)

// decodeSummary is capture.Summary with JSON keys.
type decodeSummary struct {
	Frames          int `json:"frames"`
	UnknownLinkType int `json:"unknown_link_type"`
	Packets         int `json:"packets"`
	Good            int `json:"good"`
	Bad             int `json:"bad"`
	Unchecked       int `json:"unchecked"`
}

// packetEntry is the JSON form of a packet. A nil pointer is a field that the packet does not have.
type packetEntry struct {
	Frame   int     `json:"frame"`
	Segment int     `json:"segment,omitzero"`
	Time    string  `json:"time"`
	Framing string  `json:"framing"`
	Src     string  `json:"src"`
	Dst     string  `json:"dst"`
	VLAN    *uint16 `json:"vlan,omitzero"`

	Opcode     *wire.Opcode `json:"opcode"`
	OpcodeName *string      `json:"opcode_name,omitzero"`
	DestQP     *hw.QPN      `json:"dest_qp"`
	PSN        *hw.PSN      `json:"psn"`
	PKey       *uint16      `json:"pkey,omitzero"`
	Solicited  bool         `json:"solicited,omitzero"`
	AckRequest bool         `json:"ack_request,omitzero"`
	FECN       bool         `json:"fecn,omitzero"`
	BECN       bool         `json:"becn,omitzero"`

	SrcQP      *hw.QPN        `json:"src_qp,omitzero"`
	QKey       *uint32        `json:"qkey,omitzero"`
	Addr       *hex64         `json:"addr,omitzero"`
	RKey       *hw.Key        `json:"rkey,omitzero"`
	DMALen     *uint32        `json:"dma_len,omitzero"`
	Operand    *hex64         `json:"operand,omitzero"`
	Compare    *hex64         `json:"compare,omitzero"`
	Syndrome   *wire.Syndrome `json:"syndrome,omitzero"`
	MSN        *uint32        `json:"msn,omitzero"`
	Original   *hex64         `json:"original,omitzero"`
	Imm        *uint32        `json:"imm,omitzero"`
	Invalidate *uint32        `json:"invalidate,omitzero"`
	PayloadLen *int           `json:"payload_len,omitzero"`

	ICRCOK  *bool  `json:"icrc_ok"`
	VCRCOK  *bool  `json:"vcrc_ok,omitzero"`
	Problem string `json:"problem,omitzero"`
}

// A hex64 is encoded as a hexadecimal string, because JSON parsers may round numbers above 2⁵³.
type hex64 uint64

var _ encoding.TextMarshaler = hex64(0)

func (v hex64) MarshalText() ([]byte, error) { return fmt.Appendf(nil, "%#x", uint64(v)), nil }

func newPacketEntry(p *capture.Packet) packetEntry {
	h, has := &p.Header, newPartsTest(p)
	e := packetEntry{
		Frame: p.Frame, Segment: p.Segment, Time: p.Time.Format(time.RFC3339Nano), Framing: p.Framing.String(),
		VLAN: optional(p.Ethernet.VLAN.Tagged, p.Ethernet.VLAN.ID),

		Opcode: optional(p.HasBTH, h.Opcode), OpcodeName: optional(p.HasBTH, h.Opcode.String()),
		DestQP: optional(p.HasBTH, h.DestQPN), PSN: optional(p.HasBTH, h.PSN), PKey: optional(p.HasBTH, h.PKey),
		Solicited: h.Solicited, AckRequest: h.AckRequest, FECN: h.FECN, BECN: h.BECN,

		SrcQP:      optional(has(wire.DETH), h.SrcQPN),
		QKey:       optional(has(wire.DETH), h.QKey),
		Addr:       optional(has(wire.RETH|wire.AtomicETH), hex64(h.Remote.Addr)),
		RKey:       optional(has(wire.RETH|wire.AtomicETH), h.Remote.RKey),
		DMALen:     optional(has(wire.RETH), h.DMALen),
		Operand:    optional(has(wire.AtomicETH), hex64(h.Operand)),
		Compare:    optional(has(wire.AtomicETH), hex64(h.Compare)),
		Syndrome:   optional(has(wire.AETH), h.Syndrome),
		MSN:        optional(has(wire.AETH), h.MSN),
		Original:   optional(has(wire.AtomicAckETH), hex64(h.Original)),
		Imm:        optional(has(wire.Imm), h.Imm),
		Invalidate: optional(has(wire.IETH), h.Imm),
		PayloadLen: optional(has(wire.Payload), p.PayloadLen),

		ICRCOK: optional(p.ICRC != wire.CRCUnchecked, p.ICRC == wire.CRCGood),
		VCRCOK: optional(p.VCRC != wire.CRCUnchecked, p.VCRC == wire.CRCGood),
	}
	e.Src, e.Dst = formatEndpoints(p)
	if p.Problem != nil {
		e.Problem = p.Problem.Error()
	}
	return e
}

func optional[T any](present bool, v T) *T {
	if !present {
		return nil
	}
	return &v
}
