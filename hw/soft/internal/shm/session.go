package shm

import (
	"slices"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/fifo"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mmap"
	"github.com/dpeng/dpeng/ring"
)

// A session's segment has one side for each port, the dialer's first. Only touched pages
// use memory, and few pages of the grant table are touched.
const (
	wordSpacing  = 2 * ring.CacheLine
	hazardOffset = 2 * wordSpacing
	ringOffset   = hazardOffset + wordSpacing + 8*maxTargets
	grantOffset  = ringOffset + ring.SPSCSize
	grantCount   = 2 * hca.MaxQPs
	sideSize     = grantOffset + 8*grantCount
	sessionSize  = 2 * sideSize
)

// A side is the part of the segment in which one port publishes its state.
type side struct {
	asleep      *ring.Word32 // the port requests a wake-up; the peer clears it
	nakCount    *ring.Word32 // the number of NAKs that the port has written
	hazard      *ring.Word64 // the port's direct copy in progress: see evict.go
	targets     []target     // the ranges that the copy writes
	requestRing []byte       // the SPSC ring of the port's requests
	grants      []byte       // a grant for each of the port's QPs: see direct.go
}

func newSide(mem []byte) side {
	return side{
		asleep:      ring.At32(mem),
		nakCount:    ring.At32(mem[wordSpacing:]),
		hazard:      ring.At64(mem[hazardOffset:]),
		targets:     memutil.Slots[target](mem[hazardOffset+8:][:8*maxTargets]),
		requestRing: mem[ringOffset:grantOffset],
		grants:      mem[grantOffset:sideSize],
	}
}

// A session is one port's state for the segment and socket that it shares with another. The
// HCA's lock guards all fields but channel.
type session struct {
	link      *link
	lid       hw.LID // the peer's
	dialed    bool
	successor *session // replaces this session once it is idle
	closed    bool
	// peerClosed is set if the peer closed its socket. It does that with its HCA's lock
	// held or by exiting, so it is not copying.
	peerClosed    bool
	evictionDepth int // nested calls of evict

	segment      *mmap.Segment
	ours, theirs side
	out          ring.Producer
	in           ring.Consumer

	inflight          fifo.Queue[inflightBatch] // in ring order
	blockedConns      fifo.Queue[*conn]         // waiting for space in the ring
	acked             ring.Position             // the peer's latest known consumer position
	seenNAKCount      uint32
	pollsUntilAckRead int           // polls until the peer's consumer position is read
	stalledFor        time.Duration // how long the peer is known to have left the ring full

	channel  *channel
	wakePeer func()
	sharing
}

const (
	// packetsPerPoll bounds the packets that one poll receives from one peer.
	packetsPerPoll = 64
	// ackDelayPollCount is the number of polls, after a batch from the peer, that rely on
	// its next batch to carry the acknowledgement. Reading the peer's consumer position
	// would take that cache line from it, and delay each of its replies.
	ackDelayPollCount = 24
)

func newSession(l *link, lid hw.LID, ch *channel, segment *mmap.Segment, dialed bool) *session {
	s := &session{link: l, lid: lid, dialed: dialed, segment: segment, channel: ch, wakePeer: ch.newWakeFunc(), sharing: newSharing()}
	s.ours, s.theirs = newSide(segment.Bytes()), newSide(segment.Bytes()[sideSize:])
	if !dialed {
		s.ours, s.theirs = s.theirs, s.ours
	}
	s.out, s.in = ring.NewProducer(s.ours.requestRing), ring.NewConsumer(s.theirs.requestRing)
	return s
}

func (s *session) poll() (worked bool) {
	s.pollsUntilAckRead = max(s.pollsUntilAckRead-1, 0)
	if s.inflight.Len() > 0 {
		if s.pollsUntilAckRead == 0 {
			s.recordAck(s.out.Consumed())
		}
		worked = s.completeAcked()
	}
	if s.in.PollWithPrefetch() {
		if err := s.receiveBatches(); err != nil {
			s.dropPeer(err)
		}
		return true
	}
	return worked
}

// receiveBatches executes the peer's batches, and acknowledges them.
func (s *session) receiveBatches() error {
	for packets := 0; packets < packetsPerPoll; {
		record, err := s.in.Next()
		if err != nil {
			return err
		}
		var n int
		if t := s.link.tap; t != nil {
			n, err = t.respond(s, record)
		} else {
			n, err = s.respond(record)
		}
		if err != nil {
			return err
		}
		if packets += n; !s.in.Ready() {
			break
		}
	}
	s.pollsUntilAckRead = ackDelayPollCount
	s.in.Release()
	s.wakePeerIfSleeping()
	return nil
}

// wakePeerIfSleeping must follow a full barrier. prepareSleep has one between setting
// asleep and checking the rings, so at least one side sees the other's store.
func (s *session) wakePeerIfSleeping() {
	if s.theirs.asleep.Load() != 0 && s.theirs.asleep.Swap(0) != 0 {
		s.wakePeer()
	}
}

// prepareSleep requests a wake-up from the peer, and reports whether there is no work.
func (s *session) prepareSleep() bool {
	s.ours.asleep.Store(1)
	s.pollsUntilAckRead = 0
	s.recordAck(s.out.Consumed())
	return !s.in.Ready() && !s.isOldestAcked()
}

// isIdle reports whether no local request depends on the session.
func (s *session) isIdle() bool { return s.inflight.Len() == 0 && s.blockedConns.Len() == 0 }

func (s *session) dropPeer(err error) {
	s.link.hca.Logger.Error("shm: dropped a peer", "lid", s.lid, "error", err)
	s.link.handlePeerLoss(s.lid, err)
}

// handleEOF handles the end of the control socket. Batches and acknowledgements that the
// peer published before it closed are still processed.
func (s *session) handleEOF() {
	for _, other := range slices.Clone(s.link.sessions) {
		if other.lid != s.lid {
			continue
		}
		other.peerClosed = true
		for range ring.SPSCCapacity / ring.CacheLine {
			if other.pollsUntilAckRead = 0; other.closed || !other.poll() {
				break
			}
		}
	}
	s.link.handlePeerLoss(s.lid, errPeerExited)
}

func (s *session) close() {
	l := s.link
	s.closed = true
	for i := range s.inflight.Len() {
		if batch := s.inflight.At(i); batch.conn != nil { // Its buffers are about to be flushed.
			batch.header.cancel()
		}
	}
	s.revokeGrants()
	l.sessions = slices.DeleteFunc(l.sessions, func(other *session) bool { return other == s })
	delete(l.routes, s.lid)
	s.stopSharing()
	s.channel.close()
	if err := s.segment.Close(); err != nil {
		l.hca.Logger.Error("shm: unmap a session", "error", err)
	}
}
