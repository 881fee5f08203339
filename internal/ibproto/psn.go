package ibproto

import "github.com/dpeng/dpeng/hw"

const psnMask = 1<<24 - 1

// AddPSN returns the PSN n packets after p, or before it if n is negative.
func AddPSN(p hw.PSN, n int) hw.PSN { return (p + hw.PSN(n)) & psnMask }

// SubPSN returns the signed distance from b to a modulo 2²⁴, in the range -2²³ to 2²³-1.
// It is negative if a is a duplicate and b the expected PSN, also across a wraparound.
func SubPSN(a, b hw.PSN) int { return int(int32(a-b) << 8 >> 8) }

// PacketCount returns the number of packets, and so of PSNs, in a message of n bytes.
func PacketCount(n int, mtu hw.MTU) int { return max(1, (n+int(mtu)-1)/int(mtu)) }

// PadLen returns the number of zero bytes that align a payload of payloadLen bytes to 4.
func PadLen(payloadLen int) int { return -payloadLen & 3 }
