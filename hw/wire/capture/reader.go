package capture

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/dpeng/dpeng/hw/wire"
)

// A Reader returns the RDMA packets of a pcap or pcapng file, which may be gzipped. It
// keeps one record in memory at a time.
//
// A UDP datagram is treated as RoCEv2 if its destination port is 4791 or in Ports, if its
// ICRC is correct, or if an earlier datagram to the same address and port had a correct
// ICRC.
type Reader struct {
	Ports []uint16

	file    file
	learned map[netip.AddrPort]bool
	summary Summary

	shared      Packet // the fields common to all packets of batch
	batch       batch
	nextIndex   int // index in batch of the next packet
	packetCount int
}

// maxLearnedCount limits Reader.learned, the destinations on other UDP ports.
const maxLearnedCount = 1 << 16

// A Summary counts what a Reader has read.
type Summary struct {
	Frames          int // records in the file
	UnknownLinkType int // records with an unsupported link type
	Packets         int // RDMA packets: Good + Bad + Unchecked
	Good            int
	Bad             int // bad ICRC or bad VCRC
	Unchecked       int
}

// NewReader reads the file header from in. It returns [ErrNotCapture] if the header is
// missing or invalid.
func NewReader(in io.Reader) (*Reader, error) {
	f, err := openFile(in)
	if err != nil {
		return nil, err
	}
	return &Reader{file: f, learned: make(map[netip.AddrPort]bool)}, nil
}

// Summary returns the counts so far.
func (r *Reader) Summary() Summary { return r.summary }

// Next returns the next RDMA packet. At the end of the file it returns io.EOF, or an error
// that wraps [ErrTruncated] or [ErrCorrupt].
func (r *Reader) Next() (Packet, error) {
	for r.nextIndex == r.packetCount {
		rec, err := r.file.readRecord()
		if errors.Is(err, io.EOF) {
			return Packet{}, io.EOF
		} else if err != nil {
			return Packet{}, fmt.Errorf("frame %d: %w", r.summary.Frames+1, err)
		}
		r.summary.Frames++
		r.nextIndex, r.packetCount = 0, r.loadRecord(rec)
	}
	p := r.shared
	if p.Problem == nil {
		r.batch.decode(&p, r.nextIndex)
	}
	r.nextIndex++
	r.summary.add(p.CRCs)
	return p, nil
}

// loadRecord makes rec the current record and returns its number of RDMA packets.
func (r *Reader) loadRecord(rec record) int {
	r.shared = Packet{Frame: r.summary.Frames, Time: rec.time}
	p := &r.shared
	rest, err := p.parseEnvelope(rec.linkType, rec.data)
	if errors.Is(err, errLinkType) {
		r.summary.UnknownLinkType++
	}
	if p.Framing == 0 {
		return 0
	}
	dst := netip.AddrPortFrom(wire.AddrOf(p.GRH.DGID), p.UDP.DstPort)
	isKnownRDMA := p.Framing != wire.RoCEv2 || dst.Port() == wire.UDPPort || slices.Contains(r.Ports, dst.Port()) || r.learned[dst]
	if err != nil {
		if !isKnownRDMA {
			return 0
		}
		p.Problem = err
		p.parse(rest[:max(0, min(len(rest), p.PacketSize()))], p.PacketSize())
		return 1
	}
	r.batch = newBatch(&p.Envelope, rest)
	if !isKnownRDMA {
		if !r.batch.confirmed {
			return 0
		}
		if len(r.learned) < maxLearnedCount {
			r.learned[dst] = true
		}
	}
	return r.batch.packetCount()
}

func (s *Summary) add(crcs wire.CRCs) {
	s.Packets++
	switch {
	case crcs.OK():
		s.Good++
	case crcs.ICRC == wire.CRCBad || crcs.VCRC == wire.CRCBad:
		s.Bad++
	default:
		s.Unchecked++
	}
}
