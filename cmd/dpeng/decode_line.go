package main

import (
	"fmt"
	"net/netip"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/hw/wire/capture"
)

func (printer *packetPrinter) printLine(p *capture.Packet) error {
	if printer.start.IsZero() {
		printer.start = p.Time
	}
	printIf := func(condition bool, format string, args ...any) {
		if condition {
			fmt.Fprintf(printer.out, format, args...)
		}
	}
	number := fmt.Sprint(p.Frame)
	if p.Segment > 0 {
		number += fmt.Sprint(".", p.Segment)
	}
	src, dst := formatEndpoints(p)
	h, has := &p.Header, newPartsTest(p)
	printIf(true, "%-7s %10.6f  %v %s > %s", number, p.Time.Sub(printer.start).Seconds(), p.Framing, src, dst)
	printIf(p.Ethernet.VLAN.Tagged, " vlan=%d", p.Ethernet.VLAN.ID)
	printIf(p.HasBTH, "  %v qp=%#06x psn=%d", h.Opcode, h.DestQPN, h.PSN)
	printIf(p.HasBTH && h.PKey != wire.DefaultPKey, " pkey=%#04x", h.PKey)
	printIf(h.Solicited, " solicited")
	printIf(h.AckRequest, " ack-request")
	printIf(h.FECN, " fecn")
	printIf(h.BECN, " becn")
	printIf(has(wire.DETH), " src-qp=%#06x qkey=%#x", h.SrcQPN, h.QKey)
	printIf(has(wire.RETH|wire.AtomicETH), " addr=%#x rkey=%#x", h.Remote.Addr, h.Remote.RKey)
	printIf(has(wire.RETH), " dma-len=%d", h.DMALen)
	printIf(has(wire.AtomicETH), " operand=%#x compare=%#x", h.Operand, h.Compare)
	printIf(has(wire.AETH), " %v msn=%d", h.Syndrome, h.MSN)
	printIf(has(wire.AtomicAckETH), " original=%#x", h.Original)
	printIf(has(wire.Imm), " imm=%#x", h.Imm)
	printIf(has(wire.IETH), " invalidate=%#x", h.Imm)
	printIf(has(wire.Payload), " len=%d", p.PayloadLen)
	printIf(true, "  ICRC %s", crcStatusNames[p.ICRC])
	printIf(p.Framing == wire.InfiniBand, ", VCRC %s", crcStatusNames[p.VCRC])
	printIf(p.Problem != nil, " (%v)", p.Problem)
	return printer.out.WriteByte('\n')
}

var crcStatusNames = [...]string{wire.CRCUnchecked: "unchecked", wire.CRCGood: "ok", wire.CRCBad: "BAD"}

// newPartsTest returns a function that reports whether p has any of the given header
// parts and they could be decoded.
func newPartsTest(p *capture.Packet) func(wire.Parts) bool {
	return func(parts wire.Parts) bool {
		return p.HasHeader && p.Header.Opcode.Has(parts) && (parts != wire.Payload || p.PayloadLen >= 0)
	}
}

func formatEndpoints(p *capture.Packet) (src, dst string) {
	formatEndpoint := func(lid hw.LID, gid hw.GID, port uint16) string {
		switch {
		case p.Framing == wire.RoCEv2:
			return netip.AddrPortFrom(wire.AddrOf(gid), port).String()
		case p.Global:
			return gid.String()
		default:
			return fmt.Sprint("lid:", lid)
		}
	}
	return formatEndpoint(p.LRH.SLID, p.GRH.SGID, p.UDP.SrcPort), formatEndpoint(p.LRH.DLID, p.GRH.DGID, p.UDP.DstPort)
}
