package eth

import (
	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/sock"
	"github.com/dpeng/dpeng/hw/wire"
)

// batchSize is the maximum number of frames per system call.
const batchSize = 32

type frame struct {
	route *route
	bytes []byte
}

type sender struct {
	buffer   []byte // backs frames
	frames   []frame
	messages sock.SendBatch
}

func newSender() sender {
	return sender{buffer: make([]byte, 0, batchSize*wire.MaxFrameSize), frames: make([]frame, 0, batchSize), messages: sock.NewSendBatch(batchSize)}
}

// ReservePacket implements [transport.Route].
func (r *route) ReservePacket(size int) []byte {
	m, s := r.medium, &r.medium.out
	if len(s.frames) == batchSize {
		m.Flush()
	}
	r.envelope.Ethernet.Dst, r.envelope.Ethernet.Src = *r.to, m.Interface.MAC
	start, end := len(s.buffer), len(s.buffer)+r.envelope.Size()+size
	s.buffer = s.buffer[:end]
	bytes := s.buffer[start:end:end]
	n, _ := r.envelope.Put(bytes, size) // Route checked the envelope.
	s.frames = append(s.frames, frame{r, bytes})
	return bytes[n:]
}

// CopyPayload implements [transport.Route].
func (*route) CopyPayload(packet []byte, offset int, payload []byte) { copy(packet[offset:], payload) }

// Flush implements [transport.Medium].
func (m *Medium) Flush() {
	s, wasEmpty := &m.out, m.loopback.empty()
	outgoing := s.frames[:0]
	for _, f := range s.frames {
		e := &f.route.envelope
		f.route.flow.PutICRC(f.bytes[e.Size():], 0)
		if m.Capture != nil {
			m.Capture(hw.Ethernet, f.bytes)
		}
		// A switch does not forward a frame to the port that it came from.
		isLocal := m.isDestination(e)
		if isLocal && !m.loopback.push(f.bytes, int(m.BufferSize)) {
			m.reportSendError(f, unix.ENOBUFS)
		}
		if !isLocal || isMulticastMAC(e.Ethernet.Dst) {
			s.messages.Set(len(outgoing), f.bytes, nil, nil)
			outgoing = append(outgoing, f)
		}
	}
	for i := 0; i < len(outgoing); i++ {
		var errno unix.Errno
		if i, errno, _ = s.messages.Send(m.fd, i, len(outgoing)); errno != 0 {
			m.reportSendError(outgoing[i], errno)
		}
	}
	s.frames, s.buffer = s.frames[:0], s.buffer[:0]
	if wasEmpty && !m.loopback.empty() {
		m.Wake()
	}
}

func (m *Medium) reportSendError(f frame, errno unix.Errno) {
	if m.fd < 0 {
		errno = unix.ENODEV
	}
	e := &f.route.envelope
	m.ReportSendError(e, f.bytes[e.Size():], errno, m.Interface.MTU)
}
