package integration_test

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const ipoibSize = 4

var be = binary.BigEndian

// A packetSpec describes an IPoIB payload. The unspecified fields are random.
type packetSpec struct {
	ipv6         bool
	options      bool // IPv4 options, or an IPv6 extension header
	fragment     bool
	protocol     layers.IPProtocol // TCP or UDP if zero
	zeroChecksum bool              // the TCP or UDP checksum computes to zero
}

// A packet is an IPoIB payload serialized by gopacket.
type packet struct {
	bytes []byte
	// The offsets of the checksums that an HCA can fill in, or 0.
	ipChecksumOffset, l4ChecksumOffset int
}

type generator struct {
	*rand.Rand
	t *testing.T
}

func newGenerator(t *testing.T) generator { return generator{rand.New(rand.NewPCG(1, 2)), t} }

func (g generator) randomBool() bool { return g.IntN(2) == 0 }

// randomBytes returns n bytes: usually random, sometimes all ones or all zeros to exercise
// the carries.
func (g generator) randomBytes(n int) []byte {
	b, kind := make([]byte, n), g.IntN(8)
	for i := range b {
		b[i] = []byte{0, 0xff, byte(g.Uint32())}[min(kind, 2)]
	}
	return b
}

// newIPHeaders returns the IP headers for r.
func (g generator) newIPHeaders(r packetSpec) (gopacket.NetworkLayer, []gopacket.SerializableLayer) {
	if r.ipv6 {
		ip := &layers.IPv6{Version: 6, FlowLabel: g.Uint32N(1 << 20), NextHeader: r.protocol, HopLimit: 64, SrcIP: g.randomBytes(16), DstIP: g.randomBytes(16)}
		switch {
		case r.fragment:
			ip.NextHeader = layers.IPProtocolIPv6Fragment
			return ip, []gopacket.SerializableLayer{ip, &layers.IPv6Fragment{NextHeader: r.protocol, MoreFragments: true}}
		case r.options:
			ip.NextHeader = layers.IPProtocolIPv6Destination
			return ip, []gopacket.SerializableLayer{ip, gopacket.Payload{byte(r.protocol), 0, 1, 4, 0, 0, 0, 0}}
		}
		return ip, []gopacket.SerializableLayer{ip}
	}
	ip := &layers.IPv4{Version: 4, TOS: uint8(g.Uint32()), Id: uint16(g.Uint32()), TTL: 64, Protocol: r.protocol, SrcIP: g.randomBytes(4), DstIP: g.randomBytes(4)}
	if r.options {
		ip.Options = slices.Repeat([]layers.IPv4Option{{OptionType: 148, OptionLength: 4, OptionData: g.randomBytes(2)}}, 1+g.IntN(10))
	}
	switch {
	case r.fragment && g.randomBool():
		ip.Flags = layers.IPv4MoreFragments
	case r.fragment:
		ip.FragOffset = 1 << g.IntN(13)
	case g.randomBool():
		ip.Flags = layers.IPv4DontFragment
	}
	return ip, []gopacket.SerializableLayer{ip}
}

// newPacket returns a packet with correct checksums. Even a fragment holds a complete L4
// segment, so that an HCA that ignores fragmentation fails the test.
func (g generator) newPacket(r packetSpec) (p packet) {
	if r.protocol == 0 {
		r.protocol = []layers.IPProtocol{layers.IPProtocolTCP, layers.IPProtocolUDP}[g.IntN(2)]
	}
	ip, stack := g.newIPHeaders(r)
	data := gopacket.Payload(g.randomBytes(g.IntN(1 << g.IntN(11))))
	if r.zeroChecksum {
		data = append(gopacket.Payload{0, 0}, data...)
	}
	var fromData int // distance from the L4 checksum field to the data
	switch r.protocol {
	case layers.IPProtocolTCP:
		tcp := &layers.TCP{SrcPort: layers.TCPPort(g.Uint32()), DstPort: 9, Seq: g.Uint32(), ACK: true}
		tcp.Options = slices.Repeat([]layers.TCPOption{{OptionType: layers.TCPOptionKindNop}}, 4*g.IntN(4))
		assert.OK(g.t, tcp.SetNetworkLayerForChecksum(ip))
		stack, fromData = append(stack, tcp), 4+len(tcp.Options)
	case layers.IPProtocolUDP:
		udp := &layers.UDP{SrcPort: layers.UDPPort(g.Uint32()), DstPort: 9}
		assert.OK(g.t, udp.SetNetworkLayerForChecksum(ip))
		stack, fromData = append(stack, udp), 2
	}
	etherType := layers.EthernetTypeIPv6
	if !r.ipv6 {
		etherType, p.ipChecksumOffset = layers.EthernetTypeIPv4, ipoibSize+10
	}
	serialize := func() []byte {
		buffer, options := gopacket.NewSerializeBuffer(), gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}
		assert.OK(g.t, gopacket.SerializeLayers(buffer, options, append(stack, data)...))
		return append(be.AppendUint32(nil, uint32(etherType)<<16), buffer.Bytes()...)
	}
	if p.bytes = serialize(); fromData > 0 && !r.fragment && (!r.ipv6 || !r.options) {
		p.l4ChecksumOffset = len(p.bytes) - len(data) - fromData
	}
	if r.zeroChecksum {
		copy(data[:2], p.bytes[p.l4ChecksumOffset:])
		p.bytes = serialize()
	}
	return p
}

// newRandomPacket returns a packet with a random packetSpec.
func (g generator) newRandomPacket() packet {
	r := packetSpec{ipv6: g.IntN(3) == 0, options: g.IntN(3) == 0, fragment: g.IntN(6) == 0}
	switch g.IntN(8) {
	case 0:
		r.protocol = layers.IPProtocolGRE
	case 1:
		r.zeroChecksum, r.fragment, r.options = true, false, false
	}
	return g.newPacket(r)
}

// A gopacketResult is the result of verifying a payload's checksums with gopacket.
type gopacketResult struct {
	ipv4 bool
	ip   bool // a complete IPv6 packet, or a complete IPv4 packet with a correct header checksum
	l4   bool // the IP packet holds a complete TCP or UDP segment with a correct checksum
}

func verifyWithGopacket(t *testing.T, payload []byte) (v gopacketResult) {
	if len(payload) < ipoibSize {
		return v
	}
	decoded := gopacket.NewPacket(payload[ipoibSize:], layers.EthernetType(be.Uint16(payload)), gopacket.Default)
	valid := func(err error, result gopacket.ChecksumVerificationResult) bool { return err == nil && result.Valid }
	switch ip := decoded.NetworkLayer().(type) {
	case *layers.IPv4:
		v.ipv4, v.ip = true, ip.Version == 4 && len(ip.Contents) >= 20 && int(ip.Length) <= len(payload)-ipoibSize && valid(ip.VerifyChecksum())
	case *layers.IPv6:
		v.ip = ip.Version == 6 && 40+int(ip.Length) <= len(payload)-ipoibSize
	}
	l4, ok := decoded.TransportLayer().(interface {
		gopacket.Layer
		gopacket.LayerWithChecksum
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	})
	if ok && v.ip && len(l4.LayerContents()) > 0 {
		assert.OK(t, l4.SetNetworkLayerForChecksum(decoded.NetworkLayer()))
		v.l4 = valid(l4.VerifyChecksum())
	}
	return v
}
