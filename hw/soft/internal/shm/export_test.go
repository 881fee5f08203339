package shm

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/ring"
)

// A FakePeer sends whatever a test specifies. The external tests use the link's internals
// only through this file.
type FakePeer struct {
	tb      testing.TB
	channel channel
	segment *mmap.Segment
	out     ring.Producer
}

// The fake peer's QP number, and the address, key and size of its one region.
const (
	FakePeerQPN        = 0x777
	FakePeerBase       = 0x1000
	FakePeerKey        = 7
	fakePeerRegionSize = 4096
)

// NewFakePeer dials a port, and closes the socket when the test ends.
func NewFakePeer(tb testing.TB, fabric string, lid hw.LID) *FakePeer {
	tb.Helper()
	p := &FakePeer{tb: tb, segment: assert.Must(mmap.NewSegment("dpeng-fake-peer", sessionSize, mmap.Writable))(tb)}
	p.channel.conn = assert.Must(net.DialUnix(network, nil, (&link{fabric: fabric}).address(lid)))(tb)
	p.out = ring.NewProducer(newSide(p.segment.Bytes()).requestRing)
	tb.Cleanup(func() {
		p.channel.close()
		assert.OK(tb, p.segment.Close())
	})
	return p
}

// Datagrams returns valid control datagrams from lid: hello, offer, mapped and withdraw.
// Each datagram of one byte is meant to carry a descriptor.
func Datagrams(lid hw.LID) (all [][]byte) {
	for _, m := range []message{
		{Kind: hello, LID: lid},
		{Kind: offer, Key: FakePeerKey, Base: FakePeerBase, Size: fakePeerRegionSize, Access: hw.FullAccess},
		{Kind: mapped, Key: FakePeerKey},
		{Kind: withdraw, Key: FakePeerKey},
	} {
		m.Version = version
		encoded, _ := binary.Append(nil, binary.LittleEndian, m) // It has a fixed size.
		if all = append(all, encoded); m.Kind == hello || m.Kind == offer {
			all = append(all, oneByte)
		}
	}
	return all
}

// SendDatagram sends datagram, optionally with the descriptor of the fake peer's segment.
func (p *FakePeer) SendDatagram(datagram []byte, withDescriptor bool) {
	var oob []byte
	if withDescriptor {
		oob = unix.UnixRights(int(p.segment.File().Fd()))
	}
	_, _, _ = p.channel.conn.WriteMsgUnix(datagram, oob, nil) // The port may have closed the socket.
}

// SendHelloAndOffer starts a session, and offers the fake peer's region, which is the start
// of the session's own segment.
func (p *FakePeer) SendHelloAndOffer(lid hw.LID) {
	for _, datagram := range Datagrams(lid)[:4] {
		p.SendDatagram(datagram, len(datagram) == 1)
	}
}

// Connect is SendHelloAndOffer that waits until the port has mapped the region.
func (p *FakePeer) Connect(lid hw.LID) {
	p.tb.Helper()
	p.SendHelloAndOffer(lid)
	assert.OK(p.tb, p.channel.conn.SetReadDeadline(time.Now().Add(assert.Timeout)))
	m, _, err := p.channel.receive(func() {})
	assert.OK(p.tb, err)
	assert.Equal(p.tb, "the reply to an offer", m.Kind, mapped)
}

// Disconnect shuts down the socket for writing, and waits for the port to close it.
func (p *FakePeer) Disconnect() {
	p.tb.Helper()
	conn := p.channel.conn
	assert.OK(p.tb, errors.Join(conn.SetReadDeadline(time.Now().Add(assert.Timeout)), conn.CloseWrite()))
	if _, err := io.Copy(io.Discard, conn); !errors.Is(err, unix.ECONNRESET) {
		assert.OK(p.tb, err)
	}
}

// SendBatch publishes packets under a batch header with PSN 0, which the QP expects.
func (p *FakePeer) SendBatch(typ hw.QPType, dest hw.QPN, count uint8, packets []byte) {
	buffer := p.out.Reserve()
	memutil.View[batchHeader](buffer).put(typ, dest, FakePeerQPN, int(count), 0, 0)
	p.out.Publish(batchHeaderSize + copy(buffer[batchHeaderSize:], packets))
}

// StallInWrite publishes the hazard of a direct write to the first 8 bytes of a region, as
// a peer does that is stopped during the copy.
func (p *FakePeer) StallInWrite(key hw.Key, dest hw.QPN) {
	ours := newSide(p.segment.Bytes())
	ours.targets[0] = newTarget(0, 8)
	ours.hazard.Store(uint64(newHazard(key, dest, 1)))
}

// Packet returns a packet of 8 bytes of data. The parts follow its header.
func Packet(op hw.Opcode, referenced bool, parts ...uint64) []byte {
	var flags packetFlags
	if referenced {
		flags, parts = byReference, append(parts, FakePeerBase, FakePeerKey)
	}
	packet := le.AppendUint64(nil, uint64(newPacketHeader(op, flags, 8)))
	for _, part := range parts {
		packet = le.AppendUint64(packet, part)
	}
	return packet
}
