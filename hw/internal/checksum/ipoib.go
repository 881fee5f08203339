package checksum

import "github.com/dpeng/dpeng/hw"

// IPoIBSize is the size of the header that starts an IPoIB payload (RFC 4391): an
// EtherType and two reserved bytes. An IP packet follows.
const IPoIBSize = 4

const (
	etherTypeIPv4 = 0x0800
	etherTypeIPv6 = 0x86dd
	ipv4Size      = 20
	fragmentMask  = 1<<14 - 1 // the MF flag and the fragment offset
)

// Result describes the IP packet in an IPoIB payload, as an HCA reports it. It is zero if
// the payload does not hold a complete IP packet.
type Result struct {
	IPv4, IPv6 bool
	Options    bool // IPv4 only
	Fragment   bool // IPv4 only
	IPGood     bool // IPv4 with a correct header checksum

	// TCP or UDP is set if a complete segment directly follows the IP header.
	TCP, UDP bool
	// Sum is the one's complement sum of that segment and its pseudo-header. It is 0xffff
	// if the checksum is correct, or is omitted in UDP over IPv4.
	Sum uint16
}

// L4Good reports whether c is a TCP or UDP packet whose checksums are all correct.
func (c Result) L4Good() bool { return (c.IPGood || c.IPv6) && c.Sum == sumOK }

// VerifyIPoIB verifies the checksums of an IPoIB payload.
func VerifyIPoIB(payload []byte) Result {
	c, header, l4 := parseIPoIB(payload)
	c.IPGood = c.IPv4 && VerifyIPv4(header)
	switch {
	case c.UDP && be.Uint16(l4.checksumField()) == 0:
		if c.IPv4 {
			c.Sum = sumOK
		}
	case c.UDP || c.TCP:
		c.Sum = l4.sum()
	}
	return c
}

// FillIPoIB writes the checksums selected by flags into an IPoIB payload, if the packet
// has those fields. Their previous contents are ignored.
func FillIPoIB(payload []byte, flags hw.SendFlags) {
	if flags&(hw.FillIPCsum|hw.FillL4Csum) == 0 {
		return
	}
	c, header, l4 := parseIPoIB(payload)
	if c.IPv4 && flags&hw.FillIPCsum != 0 {
		PutIPv4(header)
	}
	if (c.TCP || c.UDP) && flags&hw.FillL4Csum != 0 {
		l4.putChecksum()
	}
}

// parseIPoIB locates the IP header and the L4 segment of payload. It reads each length
// field only once, because a peer may be able to modify payload concurrently.
func parseIPoIB(payload []byte) (c Result, header []byte, l4 segment) {
	if len(payload) < IPoIBSize+ipv4Size {
		return Result{}, nil, segment{}
	}
	var size, total int
	var addresses []byte
	switch ip, version := payload[IPoIBSize:], payload[IPoIBSize]>>4; {
	case be.Uint16(payload) == etherTypeIPv4 && version == 4:
		size, total, l4.protocol, addresses = int(ip[0]&0xf)*4, int(be.Uint16(ip[2:])), ip[9], ip[12:20]
		c = Result{IPv4: true, Options: size > ipv4Size, Fragment: be.Uint16(ip[6:])&fragmentMask != 0}
	case be.Uint16(payload) == etherTypeIPv6 && version == 6 && len(ip) >= hw.GRHSize:
		size, total, l4.protocol, addresses = hw.GRHSize, hw.GRHSize+int(be.Uint16(ip[4:])), ip[6], ip[8:40]
		c = Result{IPv6: true}
	}
	if size < ipv4Size || size > total || IPoIBSize+total > len(payload) {
		return Result{}, nil, segment{}
	}
	header, l4.bytes, l4.addressSum = payload[IPoIBSize:][:size], payload[IPoIBSize+size:IPoIBSize+total], sum16(0, addresses)
	if c.Options {
		l4.addressSum = sum16(uint32(sum16(0, header[12:16])), findFinalDestination(header))
	}
	switch {
	case c.Fragment:
	case l4.protocol == protocolTCP:
		c.TCP = len(l4.bytes) >= tcpSize
	case l4.protocol == protocolUDP && len(l4.bytes) >= udpSize:
		if length := int(be.Uint16(l4.bytes[4:])); length >= udpSize && length <= len(l4.bytes) {
			c.UDP, l4.bytes = true, l4.bytes[:length]
		}
	}
	return c, header, l4
}

// findFinalDestination returns the destination address for the pseudo-header of an IPv4
// packet: the last address of its source route, if it has an unfinished one.
func findFinalDestination(header []byte) []byte {
	const endOfOptions, noOperation, looseRoute, strictRoute = 0, 1, 131, 137
	for options := header[ipv4Size:]; len(options) >= 3 && options[0] != endOfOptions; {
		kind, size, pointer := options[0], int(options[1]), int(options[2])
		switch {
		case kind == noOperation:
			size = 1
		case size < 2 || size > len(options):
			size = len(options)
		case (kind == looseRoute || kind == strictRoute) && size >= 7 && pointer < size:
			return options[size-4 : size]
		}
		options = options[size:]
	}
	return header[16:20]
}
