package capture

import (
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newBatchFrame returns one UDP datagram of sends with the given payload lengths. Their
// ICRCs use IPv4 IDs that increase by idStep.
func newBatchFrame(tb testing.TB, e wire.Envelope, idStep uint16, lengths ...int) []byte {
	tb.Helper()
	b := packSend(tb, e, 0)[:e.Size()]
	for _, n := range lengths {
		b = append(b, packSend(tb, e, n)[e.Size():]...)
		e.ID += idStep
	}
	udp := e.Size() - wire.UDPSize
	be.PutUint16(b[udp+4:], uint16(len(b)-udp))
	if e.IsIPv4() {
		be.PutUint16(b[wire.EthernetSize+2:], uint16(len(b)-wire.EthernetSize))
	} else {
		be.PutUint16(b[wire.EthernetSize+4:], uint16(len(b)-udp))
	}
	return b
}

func TestBatchSplitsOnlyWhenICRCConfirmsSize(t *testing.T) {
	for _, e := range []wire.Envelope{ipv4, ipv6} {
		small, large := newBatchFrame(t, e, 1, 64, 64, 64, 0), newBatchFrame(t, e, 1, 4096, 4096)
		for name, c := range map[string]struct {
			frame    []byte
			expected string
		}{
			"short last":                {small, "++++"},
			"empty sends":               {newBatchFrame(t, e, 1, 0, 0, 0), "+++"},
			"full size":                 {large, "++"},
			"first corrupt":             {flipBit(small, 200), "x+++"},
			"second BTH corrupt":        {flipBit(small, 175), "+x++"},
			"last corrupt":              {flipBit(small, 1), "+++x"},
			"all corrupt":               {flipBit(flipBit(large, 9), 5000), "?"},
			"truncated in the third":    {small[:len(small)-30], "++??"},
			"truncated after the first": {small[:e.Size()+80], "+???"},
			"truncated in the first":    {small[:e.Size()+79], "?"},
			"one packet, corrupted":     {flipBit(packSend(t, e, 1024), 9), "x"},
		} {
			assert.Equal(t, name, verifyEthernetFrames(t, c.frame), c.expected)
		}
	}
}

func TestBatchWithNonConsecutiveIDsIsUnchecked(t *testing.T) {
	packets := mustReadPackets(t, writePcap(t, layers.LinkTypeEthernet, newBatchFrame(t, ipv4, 0, 64, 64, 64)))
	assert.Equal(t, "ICRC statuses", formatICRCStatuses(packets), "+??")
	assert.Equal(t, "problem", packets[1].Problem, ErrLostID)
}

func TestSinglePacketWithWrongIDHasBadICRC(t *testing.T) {
	frame := packSend(t, ipv4, 64)
	frame[wire.EthernetSize+4]++
	assert.Equal(t, "ICRC statuses", verifyEthernetFrames(t, frame), "x")
}
