package shm

import (
	"errors"
	"fmt"
	"io"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/ring"
)

const (
	// maxImports keeps peers' regions to a quarter of the mappings that Linux
	// allows a process by default. Further regions work, with two copies.
	maxImports = 1 << 14
	// maxOutbox bounds the queued messages for a peer that does not read. Offers stop at
	// half of it.
	maxOutbox = 1 << 17
)

// sharing tracks the regions that a session's two ports have mapped from each other.
type sharing struct {
	exports    map[hw.Key]bool // offered; true once the peer has mapped it
	imports    map[hw.Key]*importedRegion
	lastExport *hca.Region
	lastImport *importedRegion

	outbox      fifo.Queue[outgoingMessage]
	outboxReady chan struct{} // wakes writeControl; closed with the session
}

// An importedRegion is a peer's region that this process has mapped.
type importedRegion struct {
	hca.Span
	key     hw.Key
	pd      hca.PD
	access  hw.Access // checked before direct access
	state   *hca.SharedState
	segment *mmap.Segment
}

type outgoingMessage struct {
	message
	file *os.File
}

func newSharing() sharing {
	return sharing{exports: map[hw.Key]bool{}, imports: map[hw.Key]*importedRegion{}, outboxReady: make(chan struct{}, 1)}
}

// shareRegion reports whether the peer has mapped r. If not, it offers r when possible.
func (s *session) shareRegion(r *hca.Region) bool {
	if r == nil || r.Segment == nil {
		return false
	}
	if r == s.lastExport {
		return true
	}
	isMapped, offered := s.exports[r.Key]
	switch {
	case isMapped:
		s.lastExport = r
	case !offered && s.link.tap == nil && len(s.exports) < maxImports && s.outbox.Len() < maxOutbox/2:
		s.exports[r.Key] = false
		s.queueMessage(message{Kind: offer, Key: r.Key, PD: uint32(r.PD), Base: r.Base, Size: uint64(len(r.Mem)), Access: r.Access}, r.Segment.File())
	}
	return isMapped
}

// findImport returns the peer's region for key, or nil if it is not mapped.
func (s *session) findImport(key hw.Key) *importedRegion {
	if m := s.lastImport; m != nil && m.key == key {
		return m
	}
	s.lastImport = s.imports[key]
	return s.lastImport
}

func (l *link) Withdraw(r *hca.Region) {
	for _, s := range l.sessions {
		if _, offered := s.exports[r.Key]; offered {
			delete(s.exports, r.Key)
			s.lastExport = nil
			s.queueMessage(message{Kind: withdraw, Key: r.Key}, nil)
		}
	}
	l.evictPeers(l.sessions, func(_ *session, h hazard) bool { return h.key() == r.Key })
}

func (s *session) queueMessage(m message, file *os.File) {
	s.outbox.Push(outgoingMessage{m, file})
	select {
	case s.outboxReady <- struct{}{}:
	default:
	}
}

// writeControl sends the messages in outbox, because the data path cannot block on a
// socket.
func (s *session) writeControl() {
	h := s.link.hca
	for range s.outboxReady {
		for {
			h.Lock()
			if s.outbox.Len() == 0 {
				h.Unlock()
				break
			}
			next := s.outbox.Pop()
			h.Unlock()
			if err := s.channel.send(next.message, next.file); err != nil {
				s.handleSendError(err)
				return
			}
		}
	}
}

// handleSendError closes the session after a control message could not be sent. If the
// peer has closed its socket, readControl does that after the peer's last messages.
func (s *session) handleSendError(err error) {
	h := s.link.hca
	h.Lock()
	defer h.Unlock()
	if !s.closed && !isAbsent(err) {
		s.dropPeer(err)
	}
}

// readControl handles the peer's messages until the socket closes.
func (s *session) readControl() {
	h := s.link.hca
	var err error
	for err == nil {
		var (
			m  message
			fd descriptor
		)
		if m, fd, err = s.channel.receive(h.Wake); err == nil {
			err = s.handleMessage(m, fd)
		}
	}

	h.Lock()
	defer h.Unlock()
	switch {
	case s.closed:
	case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET):
		s.handleEOF()
	default:
		s.dropPeer(err)
	}
}

func (s *session) handleMessage(m message, fd descriptor) error {
	defer fd.close()
	h := s.link.hca
	h.Lock()
	defer h.Unlock()
	if s.closed {
		return nil
	}
	switch m.Kind {
	case offer:
		s.unmapRegion(m.Key)
		if err := s.mapRegion(m, fd); err != nil {
			h.Logger.Warn("shm: a peer's region will need two copies", "lid", s.lid, "error", err)
		}
	case mapped:
		if _, offered := s.exports[m.Key]; offered {
			s.exports[m.Key] = true
		}
	case withdraw:
		s.unmapRegion(m.Key)
	default:
		return newProtocolError("a control message has kind %d, expected %d to %d (offer, mapped or withdraw)", m.Kind, offer, withdraw)
	}
	if s.outbox.Len() > maxOutbox {
		return newProtocolError("%d control messages are waiting for it to read, expected at most %d", s.outbox.Len(), maxOutbox)
	}
	return nil
}

// mapRegion maps a region that the peer offered.
func (s *session) mapRegion(m message, fd descriptor) error {
	switch {
	case s.link.tap != nil:
		return nil // While the region is unmapped, its data goes through the ring.
	case fd == noDescriptor:
		return unix.EMFILE
	case s.link.importCount >= maxImports:
		return fmt.Errorf("%w: a shm port maps at most %d regions of peers", hw.ErrLimit, maxImports)
	case m.Size > math.MaxInt64/2 || m.Base%ring.CacheLine != 0:
		return newProtocolError("an offer has %d bytes at %#x, expected under 2^62 bytes at a multiple of %d", m.Size, m.Base, ring.CacheLine)
	}
	sharing := mmap.Sharing(m.Access&(hw.RemoteWrite|hw.RemoteAtomic) != 0)
	segment, err := mmap.MapSegment(int(fd), hca.SegmentSize(int(m.Size)), sharing)
	if err != nil {
		return err
	}
	s.link.importCount++
	s.imports[m.Key] = &importedRegion{
		Base: m.Base, Mem: segment.Bytes()[:m.Size],
		key:     m.Key,
		pd:      hca.PD(m.PD),
		access:  m.Access,
		state:   hca.SharedStateOf(segment),
		segment: segment,
	}
	s.queueMessage(message{Kind: mapped, Key: m.Key}, nil)
	return nil
}

func (s *session) unmapRegion(key hw.Key) {
	m := s.imports[key]
	if m == nil {
		return
	}
	delete(s.imports, key)
	s.lastImport = nil
	s.link.importCount--
	if err := m.segment.Close(); err != nil {
		s.link.hca.Logger.Error("shm: unmap a peer's region", "error", err)
	}
}

func (s *session) stopSharing() {
	for key := range s.imports {
		s.unmapRegion(key)
	}
	s.outbox = fifo.Queue[outgoingMessage]{}
	close(s.outboxReady)
}
