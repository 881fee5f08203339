package wire

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newDatagram returns a UD send whose frame has the envelope e.
func newDatagram(e Envelope) Datagram {
	return Datagram{
		Framing: e.Framing, Ethernet: e.Ethernet,
		Port: &hw.PortInfo{
			LinkLayer: e.Framing.LinkLayer(), LID: e.LRH.SLID,
			GIDs: []hw.GID{parseGID("fe80::1"), e.GRH.SGID, {}}, PKeys: []uint16{DefaultPKey, 0x8001, 0x8000},
		},
		PKeyIndex: 1,
		Path: hw.Path{
			DLID: e.LRH.DLID, SL: e.LRH.SL, Global: e.Global, GIDIndex: 1, DGID: e.GRH.DGID,
			HopLimit: e.GRH.HopLimit, TrafficClass: e.GRH.TrafficClass, FlowLabel: e.GRH.FlowLabel,
		},
		SrcQPN: 0x12, DestQPN: 0x34, QKey: 0x11111111, OwnQKey: 0x22222222, PSN: 9,
	}
}

// roundTrip serializes d with a payload of n bytes and returns the parsed frame.
func roundTrip(t *testing.T, d Datagram, n int) Frame {
	t.Helper()
	f, err := d.Frame()
	assertErrorIs(t, "Frame", err, nil)
	f.Payload = generatePayload(n)
	return mustParse(t, d.Port.LinkLayer, packFrame(t, &f))
}

func getFrameError(d Datagram) error {
	_, err := d.Frame()
	return err
}

func TestDatagramHeadersMatchPath(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		actual := roundTrip(t, newDatagram(e), 0)
		assert.Equal(t, "header", actual.Header, Header{Opcode: 0x64, PKey: 0x8001, DestQPN: 0x34, PSN: 9, QKey: 0x11111111, SrcQPN: 0x12})
		e.LRH.VL, e.ID, e.UDP.SrcPort = 0, 0, computeSourcePort(e.GRH.FlowLabel)
		assertBytesEqual(t, "frame", packFrame(t, &actual), packFrame(t, &Frame{Envelope: e, Header: actual.Header}))
	})
}

func TestHasImmSelectsOpcode(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		d := newDatagram(e)
		d.Imm = 7
		assert.Equal(t, "opcode without HasImm", roundTrip(t, d, 4).Header.Opcode, 0x64)
		for _, d.Imm = range []uint32{0, 7} {
			d.HasImm = true
			h := roundTrip(t, d, 4).Header
			assert.Equal(t, "opcode with HasImm", h.Opcode, 0x65)
			assert.Equal(t, "immediate", h.Imm, d.Imm)
		}
	})
}

func TestLengthFieldsIncludeImmediatePadAndICRC(t *testing.T) {
	const packet = 12 + 8 + 4 + 5 + 3 + 4
	for name, fields := range map[string]map[int]uint16{ // by offset
		"local":  {4: (8 + packet) / 4},
		"global": {4: (8 + 40 + packet) / 4, 12: packet},
		"RoCEv1": {18: packet},
		"IPv4":   {16: 20 + 8 + packet, 38: 8 + packet},
		"IPv6":   {18: 8 + packet, 58: 8 + packet},
	} {
		d := newDatagram(newEnvelopes()[name])
		d.HasImm = true
		f := roundTrip(t, d, 5)
		for offset, expected := range fields {
			assert.Equal(t, fmt.Sprint(name, " at ", offset), be.Uint16(packFrame(t, &f)[offset:]), expected)
		}
	}
}

func TestPutHeadersFitsMaxHeaderSize(t *testing.T) {
	for name, expected := range map[string]int{"local": 32, "global": 72, "RoCEv1": 78, "RoCEv1 VLAN": 82, "IPv4": 66, "IPv6 VLAN": 90} {
		d := newDatagram(newEnvelopes()[name])
		d.HasImm = true
		f, buffer := roundTrip(t, d, 5), make([]byte, MaxEnvelopeSize+MaxHeaderSize)
		n, err := f.PutHeaders(buffer, 5)
		assertErrorIs(t, name, err, nil)
		assertBytesEqual(t, name, buffer[:n], packFrame(t, &f)[:expected])
	}
}

func TestEthernetAndMulticastRequireGRH(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		e.Global = false
		d := newDatagram(e)
		if e.Framing == InfiniBand {
			d.DestQPN = hw.MulticastQPN
		} else {
			_, err := e.Put(make([]byte, MaxEnvelopeSize), MinPacketSize)
			assertErrorIs(t, "Envelope.Put", err, ErrNoGRH)
		}
		assertErrorIs(t, "Datagram.Frame", getFrameError(d), ErrNoGRH)
	})
}

func TestPutSetsEtherType(t *testing.T) {
	for name, expected := range map[string]uint16{"RoCEv1": 0x8915, "RoCEv1 VLAN": 0x8915, "IPv4": 0x0800, "IPv6 VLAN": 0x86dd} {
		e := newEnvelopes()[name]
		e.Ethernet.Type = 0x0806
		assert.Equal(t, name, be.Uint16(packSendFrame(t, e, 0)[e.Ethernet.Size()-2:]), expected)
	}
}

func TestQKeyBit31SelectsQPQKey(t *testing.T) {
	d := newDatagram(newEnvelopes()["local"])
	for request, expected := range map[uint32]uint32{0x80010000: d.OwnQKey, 0x00000080: 0x80, 0x7fffffff: 0x7fffffff} {
		d.QKey = request
		assert.Equal(t, fmt.Sprintf("Q_Key %#x", request), roundTrip(t, d, 0).Header.QKey, expected)
	}
}

func TestOnlySolicitedFlagSetsSolicitedBit(t *testing.T) {
	d := newDatagram(newEnvelopes()["RoCEv1"])
	for flags, expected := range map[hw.SendFlags]bool{0: false, ^hw.Solicited: false, hw.Solicited: true} {
		d.Flags = flags
		assert.Equal(t, fmt.Sprintf("flags %#x", flags), roundTrip(t, d, 0).Header.Solicited, expected)
	}
}

func TestDatagramRejectsInvalidPKeyOrGIDIndex(t *testing.T) {
	e := newEnvelopes()["RoCEv1"]
	for _, index := range []int{-1, 2, 3} { // 2 is an empty slot
		badPKey, badGID := newDatagram(e), newDatagram(e)
		badPKey.PKeyIndex, badGID.Path.GIDIndex = index, uint8(index)
		assertErrorIs(t, "P_Key", getFrameError(badPKey), ErrPKeyIndex)
		assertErrorIs(t, "GID", getFrameError(badGID), ErrGIDIndex)
	}
	d := newDatagram(e)
	d.Port.LinkLayer = hw.InfiniBand
	assertErrorIs(t, "link layer mismatch", getFrameError(d), ErrFraming)
}

func TestPutOverwritesEveryByteOfLoopbackFrame(t *testing.T) {
	forEachEnvelope(t, func(t *testing.T, e Envelope) {
		e.Ethernet.Dst, e.GRH.DGID, e.LRH.DLID = e.Ethernet.Src, e.GRH.SGID, e.LRH.SLID
		f := roundTrip(t, newDatagram(e), 1)
		dirty := bytes.Repeat([]byte{0x55}, f.Size())
		_, err := f.Put(dirty)
		assertErrorIs(t, "Put", err, nil)
		assertBytesEqual(t, "frame written over 0x55", dirty, packFrame(t, &f))
	})
}

func TestUDPSourcePortDerivesFromFlowLabel(t *testing.T) {
	for label, expected := range map[uint32]uint16{0: 0xc000, 0x3fff: 0xffff, 0x12345: 0xe341, 0xfffff: 0xffc0} {
		assert.Equal(t, fmt.Sprintf("label %#x", label), computeSourcePort(label), expected)
	}
}
