package faultinject

import (
	"math/rand/v2"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
)

const (
	maxReorderDistance = 3
	// maxReorderDelay bounds the delay of a reordered packet if no later packet arrives.
	maxReorderDelay = 200 * time.Microsecond
)

type medium struct {
	transport.Medium
	*flapper
	packetRandom *rand.Rand
	deliver      func(*transport.Packet)
	receiveFunc  func(*transport.Packet) // m.receivePacket, allocated once

	// The packet that is delivered after reorderDistance later ones, if that is not 0.
	delayed         transport.Packet
	delayedBytes    [wire.MaxPacketSize]byte
	delayedSince    time.Duration
	reorderDistance int

	discardBuffer [wire.MaxPacketSize]byte // receives the packets that are sent during an outage
}

// WrapMedium returns inner wrapped with port.Faults, or inner itself if there are none.
func WrapMedium(port *hca.Port, inner transport.Medium) transport.Medium {
	faults := port.Faults
	if !faults.Any() {
		return inner
	}
	m := &medium{Medium: inner, packetRandom: rand.New(rand.NewPCG(faults.Seed, ^uint64(port.Num)))}
	m.flapper, m.receiveFunc = startFlapping(port, nil), m.receivePacket
	if faults.Corrupt > 0 {
		port.CorruptPacket = m.corruptPacket
	}
	return m
}

func (m *medium) shouldInject(probability float64) bool {
	return probability > 0 && m.packetRandom.Float64() < probability
}

func (m *medium) corruptPacket(packet []byte) {
	if len(packet) > 0 && m.shouldInject(m.faults.Corrupt) {
		packet[m.packetRandom.IntN(len(packet))] ^= 1 << m.packetRandom.IntN(8)
	}
}

func (m *medium) Info() hw.PortInfo {
	info := m.Medium.Info()
	if m.down {
		info.State = hw.PortDown
	}
	return info
}

func (m *medium) Receive(deliver func(*transport.Packet)) bool {
	m.deliver = deliver
	worked := m.Medium.Receive(m.receiveFunc)
	if m.reorderDistance > 0 && m.port.Now()-m.delayedSince >= maxReorderDelay {
		m.reorderDistance = 0
		deliver(&m.delayed)
		return true
	}
	return worked
}

func (m *medium) receivePacket(p *transport.Packet) {
	switch {
	case m.down || m.shouldInject(m.faults.Drop):
	case m.reorderDistance == 0 && m.shouldInject(m.faults.Reorder):
		m.delayed, m.delayedSince, m.reorderDistance = *p, m.port.Now(), 1+m.packetRandom.IntN(maxReorderDistance)
		m.delayed.Bytes = append(m.delayedBytes[:0], p.Bytes...)
	default:
		m.deliver(p)
		if m.shouldInject(m.faults.Duplicate) {
			m.deliver(p)
		}
		if m.reorderDistance == 1 {
			m.deliver(&m.delayed)
		}
		m.reorderDistance = max(m.reorderDistance-1, 0)
	}
}

func (m *medium) Sleep() bool { return m.reorderDistance == 0 && m.Medium.Sleep() }

func (m *medium) Route(to *format.Address) (transport.Route, error) {
	inner, err := m.Medium.Route(to)
	if err != nil {
		return nil, err
	}
	return &route{inner, m}, nil
}

type route struct {
	transport.Route
	medium *medium
}

func (r *route) ReservePacket(size int) []byte {
	if r.medium.down {
		return r.medium.discardBuffer[:size]
	}
	return r.Route.ReservePacket(size)
}

func (r *route) CopyPayload(packet []byte, offset int, payload []byte) {
	if !r.medium.down {
		r.Route.CopyPayload(packet, offset, payload)
	}
}
