package wire

import (
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestOpcodesOfEachService(t *testing.T) {
	const expected = "000102030405060708090a0b0c0d0e0f10111213141617" + "202122232425262728292a2b" + "6465" + "81"
	var actual []byte
	for _, op := range listKnownOpcodes() {
		actual = append(actual, byte(op))
	}
	assertBytesEqual(t, "known opcodes", actual, decodeHex(t, expected))
	assert.Equal(t, "names", fmt.Sprint(UC|WriteLastImm, UD|SendOnly, CNP, Opcode(0xa4)), "UC write-last-imm UD send-only CNP opcode 0xa4")
}

func TestMaxSizeConstantsEqualLargestSizes(t *testing.T) {
	var header, packet, envelope int
	for _, op := range listKnownOpcodes() {
		header = max(header, op.HeaderSize())
		if op.Has(Payload) {
			packet = max(packet, op.PacketSize(MaxPayloadSize))
		}
	}
	for _, e := range newEnvelopes() {
		envelope = max(envelope, e.Size())
	}
	assert.Equal(t, "header, packet, envelope", [3]int{header, packet, envelope}, [3]int{MaxHeaderSize, MaxPacketSize, MaxEnvelopeSize})
}
