package hwtest

import (
	"bytes"
	"encoding/hex"

	"github.com/dpeng/dpeng/hw"
)

// ipoibPackets are IPoIB payloads with valid checksums: the IPoIB header, an IPv4 header, and
// a segment of odd length.
var ipoibPackets = map[string]struct {
	hex   string
	l4Sum int // the offset of the segment's checksum
}{
	"UDP": {"08000000" + "45000021000140004011b6c7c0000201c0000202" + "04d20009000d332368656c6c6f", 30},
	"TCP": {"08000000" + "4500002d000140004006b6c6c0000201c0000202" + "04d20009000000010000000250180200e113000068656c6c6f", 40},
}

const ipSum = 14 // the offset of the IPv4 header's checksum

func testChecksums(s suite) {
	const ipOnly, all = hw.IPCsumOK, hw.IPCsumOK | hw.L4CsumOK
	for name, packet := range ipoibPackets {
		good, err := hex.DecodeString(packet.hex)
		must(s.t, err)
		// withBadChecksums returns a copy of the packet with the checksums at offsets
		// corrupted.
		withBadChecksums := func(offsets ...int) []byte {
			b := bytes.Clone(good)
			for _, at := range offsets {
				b[at] ^= 0x10
			}
			return b
		}
		s.test(name, func(f *fixture) {
			f.requireCaps(hw.CapChecksums)
			c, badChecksums := f.connect(hw.UD), withBadChecksums(ipSum, packet.l4Sum)
			for _, tc := range []struct {
				what           string
				sent, expected []byte
				flags          hw.SendFlags
				verified       hw.CompletionFlags
			}{
				{"valid", good, good, 0, all},
				{"invalid", badChecksums, badChecksums, 0, 0},
				{"IP filled in", badChecksums, withBadChecksums(packet.l4Sum), hw.FillIPCsum, ipOnly},
				{"L4 filled in", badChecksums, withBadChecksums(ipSum), hw.FillL4Csum, 0},
				{"both filled in", badChecksums, good, hw.FillIPCsum | hw.FillL4Csum, all},
				{"both filled in, inline", badChecksums, good, hw.FillIPCsum | hw.FillL4Csum | hw.Inline, all},
			} {
				actual, payload := c.sendPayload(tc.sent, tc.flags)
				expectEqual(f, tc.what+": payload", hex.EncodeToString(payload), hex.EncodeToString(tc.expected))
				expectEqual(f, tc.what+": flags", actual.Flags&all, tc.verified)
			}
		})
	}
	s.testEachType("without offload", func(f *fixture, typ hw.QPType) {
		if typ == hw.UD && (f.nodeA.info.Caps | f.nodeB.info.Caps).Has(hw.CapChecksums) {
			f.Skip("the device has offload")
		}
		c := f.connect(typ)
		for _, flag := range []hw.SendFlags{hw.FillIPCsum, hw.FillL4Csum} {
			n, err := c.a.qp.PostSend([]hw.SendWR{{Flags: flag, Dest: c.a.dest}})
			f.expectPosted(n, err, 0, hw.ErrInvalid)
		}
		good, err := hex.DecodeString(ipoibPackets["UDP"].hex)
		must(f, err)
		actual, _ := c.sendPayload(good, 0)
		expectEqual(f, "flags", actual.Flags&all, 0)
	})
}

// sendPayload sends payload, and returns the receive's completion and data. The sender's
// memory must not change.
func (c *conn) sendPayload(payload []byte, flags hw.SendFlags) (hw.Completion, []byte) {
	c.Helper()
	area := 0
	if c.typ().IsDatagram() {
		area = hw.GRHSize
	}
	from, to := c.a.newRegion(defaultLayout.a[0], len(payload)), c.b.newRegion(defaultLayout.b[0], area+len(payload))
	copy(from.model[guardSize:], payload)
	from.withMemory(func(mem []byte) { copy(mem[guardSize:], payload) })
	c.b.postRecv(hw.RecvWR{SGL: []hw.SGE{to.SGE(guardSize, area+len(payload))}})
	must(c, c.a.postAndWait(hw.SendWR{Flags: flags, SGL: []hw.SGE{from.SGE(guardSize, len(payload))}, Dest: c.a.dest}))

	var actual [1]hw.Completion
	must(c, errorOf(pollAtLeast(c.b.cfg.RecvCQ, actual[:], 1)))
	must(c, actual[0].Err())
	from.verify()
	to.withMemory(func(mem []byte) { payload = bytes.Clone(mem[guardSize:][area:actual[0].Len]) })
	return actual[0], payload
}
