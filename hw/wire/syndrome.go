package wire

import (
	"fmt"

	"github.com/dpeng/dpeng/internal/ibproto"
)

// A Syndrome is the first byte of an AETH: an ACK, an RNR NAK or another NAK.
type Syndrome uint8

// The syndromes. Values below ACK are ACKs with a credit count.
const (
	ACK                 Syndrome = 0x1f // with no credit information
	RNRNAK              Syndrome = 0x20 // plus a 5-bit RNR timer code
	NAKSequence         Syndrome = 0x60
	NAKInvalidRequest   Syndrome = 0x61
	NAKRemoteAccess     Syndrome = 0x62
	NAKRemoteOperation  Syndrome = 0x63
	NAKInvalidRDRequest Syndrome = 0x64
)

var nakNames = [...]string{"PSN sequence error", "invalid request", "remote access error", "remote operation error", "invalid RD request"}

// String returns the type of s, with the delay of an RNR NAK or the cause of a NAK.
func (s Syndrome) String() string {
	switch {
	case s <= ACK:
		return "ACK"
	case s < RNRNAK+32:
		return "RNR NAK " + ibproto.RNRTimer(s-RNRNAK).Delay().String()
	case s >= NAKSequence && s <= NAKInvalidRDRequest:
		return "NAK " + nakNames[s-NAKSequence]
	default:
		return fmt.Sprintf("syndrome %#02x", uint8(s))
	}
}
