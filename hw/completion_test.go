package hw_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestNDISMaskStartsAtBitZero(t *testing.T) {
	// The bits of NDIS_TCP_IP_CHECKSUM_PACKET_INFO, after three that mean "failed".
	const tcpSucceeded, udpSucceeded, ipSucceeded = 0x08, 0x10, 0x20
	for flags, expected := range map[hw.CompletionFlags]uint8{
		hw.HasGRH | hw.HasImm:     0,
		hw.L4CsumOK:               0,
		hw.IPCsumOK:               ipSucceeded,
		hw.IPCsumOK | hw.L4CsumOK: ipSucceeded | tcpSucceeded | udpSucceeded,
	} {
		assert.Equal(t, "mask", (&hw.Completion{Flags: flags}).NDISChecksums(), expected)
	}
}
