package soft_test

import (
	"cmp"
	"hash"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

const (
	simLatency = 20 * time.Microsecond
	simTick    = 10 * time.Microsecond
	simMTU     = 256
)

// simFaults holds the probability of each fault per packet.
type simFaults struct{ loss, duplicate, reorder, corrupt, mark float64 }

// A simNet is a simulated network and clock for real devices on one goroutine. Its seed
// determines every event.
type simNet struct {
	simFaults
	random      *rand.Rand
	now         time.Duration
	partitioned bool
	hosts       []*simHost
	trace       hash.Hash64 // of the time and header of every packet sent
	log         assert.Log
}

func newSimNet(seed uint64) *simNet {
	return &simNet{random: rand.New(rand.NewPCG(seed, 0)), now: time.Second, trace: fnv.New64a()}
}

func (n *simNet) randomBool(p float64) bool { return n.random.Float64() < p }

// step polls every device and advances the clock, by a longer tick if all were idle.
func (n *simNet) step() {
	tick := 20 * simTick
	for _, h := range n.hosts {
		for event := h.device.NextEvent(); event.Kind != hw.EventNone; event = h.device.NextEvent() {
			if tick = simTick; event.Kind != hw.EventProgress {
				h.events = append(h.events, event.Kind)
			}
		}
		if len(h.rxQueue) > 0 {
			tick = simTick
		}
	}
	n.now += tick
}

// runFor steps until d has passed.
func (n *simNet) runFor(d time.Duration) {
	for end := n.now + d; n.now < end; {
		n.step()
	}
}

// transmit applies the faults to p, and queues it at its destination.
func (n *simNet) transmit(p simPacket) {
	n.trace.Write([]byte(n.now.String()))
	n.trace.Write(p.bytes[:wire.BTHSize])
	i := slices.IndexFunc(n.hosts, func(h *simHost) bool { return h.gid == p.grh.DGID })
	for copies := 1; copies > 0 && i >= 0 && !n.partitioned; copies-- {
		if n.randomBool(n.duplicate) {
			copies++
		}
		if n.randomBool(n.loss) {
			continue
		}
		q := simPacket{p.grh, slices.Clone(p.bytes), n.now + simLatency}
		if n.randomBool(n.reorder) {
			q.arrivalTime += time.Duration(n.random.Int64N(int64(50 * simLatency)))
		}
		if n.randomBool(n.corrupt) {
			q.bytes[n.random.IntN(len(q.bytes))] ^= 1 << n.random.IntN(8)
		}
		if n.randomBool(n.mark) {
			q.grh.TrafficClass |= 3
		}
		n.hosts[i].rxQueue = append(n.hosts[i].rxQueue, q)
	}
}

type simPacket struct {
	grh         wire.GRH
	bytes       []byte
	arrivalTime time.Duration
}

// A simHost is a device on a simNet, and that device's medium.
type simHost struct {
	net              *simNet
	gid              hw.GID
	device           hw.Device
	port             *hca.Port
	txQueue, rxQueue []simPacket
	sent             []wire.Header // if record is set
	record           bool
	handleError      func(transport.DeliveryError, []byte)
	events           []hw.EventKind
}

func (n *simNet) addHost(tb testing.TB) *simHost {
	tb.Helper()
	h := &simHost{net: n, gid: hw.GID{0: 0xfd, 15: byte(len(n.hosts) + 1)}}
	adapter := hca.NewSimulated(n.log.Logger(), func() time.Duration { return n.now }, n.random)
	h.device = assert.Must(soft.OpenWith(adapter, func(port *hca.Port) (hca.Link, error) {
		h.port = port
		return transport.NewPort(port, h), nil
	}))(tb)
	tb.Cleanup(func() { assert.OK(tb, h.device.Close()) })
	n.hosts = append(n.hosts, h)
	return h
}

func (h *simHost) Info() hw.PortInfo {
	return hw.PortInfo{
		State: hw.PortActive, LinkLayer: hw.Ethernet, MTU: simMTU, LID: wire.UDPPort,
		GIDs: []hw.GID{h.gid}, PKeys: []uint16{wire.DefaultPKey},
	}
}

func (h *simHost) Register(hw.Entry) (int, error) { return 0, hw.ErrInvalid }
func (h *simHost) Unregister(hw.Entry) error      { return hw.ErrInvalid }

func (h *simHost) PacketCapacity(hw.MTU) int { return 64 }
func (h *simHost) OwnsAddresses() bool       { return true }
func (h *simHost) SetErrorHandler(handle func(transport.DeliveryError, []byte)) {
	h.handleError = handle
}
func (h *simHost) Sleep() bool       { return false }
func (h *simHost) Join(hw.GID) error { return nil }
func (h *simHost) Leave(hw.GID)      {}
func (h *simHost) Close()            {}

type simRoute struct {
	host *simHost
	to   hw.GID
}

func (h *simHost) Route(to *format.Address) (transport.Route, error) {
	to.Ethernet = true
	return simRoute{h, to.DGID}, nil
}

func (simRoute) CopyPayload(packet []byte, offset int, payload []byte) {
	copy(packet[offset:], payload)
}

func (r simRoute) ReservePacket(size int) []byte {
	p := simPacket{grh: wire.GRH{SGID: r.host.gid, DGID: r.to}, bytes: make([]byte, size)}
	r.host.txQueue = append(r.host.txQueue, p)
	return p.bytes
}

func (h *simHost) Flush() {
	for _, p := range h.txQueue {
		wireutil.NewGRHFlow(&p.grh).PutICRC(p.bytes, 0)
		if header := new(wire.Header); h.record && header.Peek(p.bytes) == nil {
			h.sent = append(h.sent, *header)
		}
		h.net.transmit(p)
	}
	h.txQueue = h.txQueue[:0]
}

func (h *simHost) Receive(deliver func(*transport.Packet)) (received bool) {
	slices.SortStableFunc(h.rxQueue, func(a, b simPacket) int { return cmp.Compare(a.arrivalTime, b.arrivalTime) })
	for ; len(h.rxQueue) > 0 && h.rxQueue[0].arrivalTime <= h.net.now; received = true {
		p := h.rxQueue[0]
		h.rxQueue = h.rxQueue[1:]
		if !wireutil.NewGRHFlow(&p.grh).VerifyICRC(p.bytes, 0) {
			h.port.Counters.BadICRC++
			continue
		}
		deliver(&transport.Packet{Framing: wire.RoCEv2, Global: true, GRH: p.grh, Bytes: p.bytes, SLID: wire.UDPPort})
	}
	return received
}

// A simQP is a QP on a simHost, with its CQ and memory.
type simQP struct {
	*simHost
	pd       hw.PD
	cq       hw.CQ
	qp       hw.QP
	mr       hw.MR
	endpoint hw.Endpoint
}

func (h *simHost) newQP(tb testing.TB, typ hw.QPType, memory int) *simQP {
	tb.Helper()
	e := &simQP{simHost: h, pd: assert.Must(h.device.NewPD())(tb), cq: assert.Must(h.device.NewCQ(512))(tb)}
	e.qp = assert.Must(e.pd.NewQP(hw.QPConfig{Type: typ, SendCQ: e.cq}))(tb)
	e.mr = assert.Must(e.pd.Register(make([]byte, memory), hw.FullAccess))(tb)
	e.endpoint = assert.Must(hw.NewEndpoint(h.device, e.qp, 1, 0))(tb)
	e.endpoint.PSN = hw.PSN(1<<24 - 1 - h.net.random.IntN(200)) // The PSN wraps within 200 packets.
	return e
}

// newQPPair returns two connected QPs on new hosts. adjust, unless nil, edits the attributes.
func (n *simNet) newQPPair(tb testing.TB, typ hw.QPType, memory int, adjust func(*hw.QPAttr)) (a, b *simQP) {
	tb.Helper()
	a, b = n.addHost(tb).newQP(tb, typ, memory), n.addHost(tb).newQP(tb, typ, memory)
	for _, qps := range [][2]*simQP{{a, b}, {b, a}} {
		attr := hw.NewQPAttr(qps[0].endpoint, qps[1].endpoint)
		if adjust != nil {
			adjust(&attr)
		}
		assert.OK(tb, hw.Connect(qps[0].qp, attr))
	}
	return a, b
}

func (e *simQP) poll(tb testing.TB) []hw.Completion {
	tb.Helper()
	completions := make([]hw.Completion, 32)
	return completions[:assert.Must(e.cq.Poll(completions))(tb)]
}

func (e *simQP) counters(tb testing.TB) hw.Counters {
	tb.Helper()
	return assert.Must(e.device.Counters(1))(tb)
}
