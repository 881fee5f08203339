package udp

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw/soft/internal/sock"
)

const (
	maxSegments     = 64    // per send on every supported kernel; also bounds dpeng's IPv4 IDs
	maxDatagramSize = 65507 // the largest UDP payload over IPv4
	maxGSOBatches   = 64    // per flush
	sendBufferSize  = 4 * maxDatagramSize
)

// A gsoBatch is consecutive packets with equal routes that the kernel can segment from one
// datagram: all have the same size, except that the last may be shorter.
type gsoBatch struct {
	route       *route
	start, end  int // offsets in sender.buffer
	segmentSize int
	packetCount int
	icrcCount   int // the first icrcCount packets have their ICRC
}

// canAppend reports whether a packet of size bytes along r can be appended to b.
func (b *gsoBatch) canAppend(r *route, size, maxPackets int) bool {
	length := b.end - b.start
	return (b.route == r || b.route.equal(r)) && size <= b.segmentSize && length == b.packetCount*b.segmentSize &&
		b.packetCount < maxPackets && length+size <= maxDatagramSize
}

type sender struct {
	buffer       []byte
	used         int // bytes of buffer
	batches      []gsoBatch
	segmentLimit int // maximum packetCount: 1 without segmentation offload
	messages     sock.SendBatch
	controls     [][144]byte // per batch: storage for route.control and the segment size
}

func newSender() sender {
	return sender{
		buffer: make([]byte, sendBufferSize), batches: make([]gsoBatch, 0, maxGSOBatches), segmentLimit: maxSegments,
		messages: sock.NewSendBatch(maxGSOBatches), controls: make([][144]byte, maxGSOBatches),
	}
}

// ReservePacket implements [transport.Route].
func (r *route) ReservePacket(size int) []byte {
	s := &r.medium.out
	if n := len(s.batches); n == 0 || !s.batches[n-1].canAppend(r, size, s.segmentLimit) {
		// A batch starts only where a full one fits, since a short one costs as much to send.
		if n == maxGSOBatches || s.used+maxDatagramSize > len(s.buffer) {
			r.medium.Flush()
		}
		s.batches = append(s.batches, gsoBatch{route: r, start: s.used, segmentSize: size})
	}
	b := &s.batches[len(s.batches)-1]
	s.used += size
	b.end = s.used
	b.packetCount++
	return s.buffer[s.used-size : s.used : s.used]
}

// CopyPayload implements [transport.Route].
func (r *route) CopyPayload(packet []byte, offset int, payload []byte) {
	batches := r.medium.out.batches
	if b := &batches[len(batches)-1]; b.icrcCount == b.packetCount-1 {
		r.flow.CopyAndPutICRC(packet, offset, payload, uint16(b.icrcCount))
		b.icrcCount++
	} else {
		copy(packet[offset:], payload)
	}
}

// Flush implements [transport.Medium]. It makes one system call for each sequence of
// batches from the same socket.
func (m *Medium) Flush() {
	s, version := &m.out, m.routeVersion()
	for i := range s.batches {
		if r := s.batches[i].route; r.version != version {
			r.refresh()
		}
	}
	for first, end := 0, 0; first < len(s.batches); first = end {
		fd := s.batches[first].route.socket()
		for ; end < len(s.batches) && s.batches[end].route.socket() == fd; end++ {
			s.prepareMessage(end, &s.batches[end])
		}
		m.sendBatches(fd, first, end)
	}
	s.batches, s.used = s.batches[:0], 0
}

// prepareMessage writes the missing ICRCs of b, with each packet's index as its IPv4 ID,
// and makes b message i of s.messages.
func (s *sender) prepareMessage(i int, b *gsoBatch) {
	r := b.route
	for ; b.icrcCount < b.packetCount; b.icrcCount++ {
		r.flow.PutICRC(s.packetAt(b, b.icrcCount), uint16(b.icrcCount))
	}
	control := r.control
	if b.packetCount > 1 {
		var size [2]byte
		native.PutUint16(size[:], uint16(b.segmentSize))
		control = append(sock.Control(s.controls[i][:0]), control...).Append(cmsgSegment, size[:])
	}
	s.messages.Set(i, s.buffer[b.start:b.end], &r.to, control)
}

func (s *sender) packetAt(b *gsoBatch, index int) []byte {
	start := b.start + index*b.segmentSize
	return s.buffer[start:min(start+b.segmentSize, b.end)]
}

// sendMessages is [sock.SendBatch.Send] for m.out.messages.
func (m *Medium) sendMessages(fd sock.FD, i, end int) (next int, errno unix.Errno) {
	next, errno, interrupted := m.out.messages.Send(fd, i, end)
	if interrupted {
		m.Sockets.ScheduleErrorCheck()
	}
	return next, errno
}

// sendBatches sends the prepared batches from index i up to end.
func (m *Medium) sendBatches(fd sock.FD, i, end int) {
	s := &m.out
	for i < end {
		next, errno := m.sendMessages(fd, i, end)
		for ; m.Capture != nil && i < next; i++ {
			m.captureBatch(&s.batches[i])
		}
		if next == end {
			return
		}
		switch b := &s.batches[next]; {
		case errno == unix.EINVAL && b.route.clearFlowLabel():
			for i = next; next < end; next++ { // Later batches may share the route.
				s.prepareMessage(next, &s.batches[next])
			}
			continue
		case b.packetCount > 1 && errno == unix.EMSGSIZE: // The last packet may be short enough.
			m.sendUnsegmented(fd, next)
		case b.packetCount > 1 && (errno == unix.EIO || errno == unix.EINVAL):
			// EINVAL has other causes, so offload is disabled only if single packets succeed.
			if m.sendUnsegmented(fd, next) && s.segmentLimit > 1 {
				s.segmentLimit = 1
				m.Logger.Info("no UDP segmentation offload: sending packets singly", "port", m.Num, "interface", m.Interface.Name,
					"fix", "enable transmit checksums with ethtool -K")
			}
		default:
			m.reportSendError(b, errno)
		}
		i = next + 1
	}
}

// sendUnsegmented sends each packet of batch i as its own datagram, and reports whether
// all were sent.
func (m *Medium) sendUnsegmented(fd sock.FD, i int) (ok bool) {
	s, whole, ok := &m.out, m.out.batches[i], true
	for start := whole.start; start < whole.end; start += whole.segmentSize {
		b := gsoBatch{route: whole.route, start: start, end: min(start+whole.segmentSize, whole.end), segmentSize: whole.segmentSize, packetCount: 1}
		s.prepareMessage(i, &b)
		if _, errno := m.sendMessages(fd, i, i+1); errno != 0 {
			m.reportSendError(&b, errno)
			ok = false
		} else if m.Capture != nil {
			m.captureBatch(&b)
		}
	}
	return ok
}

func (m *Medium) reportSendError(b *gsoBatch, errno unix.Errno) {
	if b.route.socket() < 0 {
		errno = unix.EADDRNOTAVAIL
	}
	for i := range b.packetCount {
		m.ReportSendError(&b.route.envelope, m.out.packetAt(b, i), errno, cmp.Or(b.route.from.egressMTU, m.Interface.MTU))
	}
}

func (m *Medium) captureBatch(b *gsoBatch) {
	e := b.route.envelope
	for i := range b.packetCount {
		e.ID = uint16(i)
		m.capturePacket(&e, m.out.packetAt(b, i))
	}
}
