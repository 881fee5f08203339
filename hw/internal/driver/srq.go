package driver

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/spin"
)

var errSRQClosed = fmt.Errorf("SRQ: %w", hw.ErrClosed)

// An SRQ is the driver's side of a shared receive queue. Pollers return slots to its free
// list, so both they and posts acquire mu, which guards the fields that follow it.
type SRQ struct {
	depth, maxSGEs int

	mu            spin.Mutex
	writer        format.SRQWriter  // nil once closed
	errorReporter PostErrorReporter // the writer, if it implements the interface
	ids           []uint64          // by slot
	posted        int
}

// NewSRQ returns an SRQ over a ring with the given number of slots.
func NewSRQ(writer format.SRQWriter, slots int, cfg hw.SRQConfig) *SRQ {
	errorReporter, _ := writer.(PostErrorReporter)
	return &SRQ{depth: cfg.Depth, maxSGEs: cfg.SGEs, writer: writer, errorReporter: errorReporter, ids: make([]uint64, slots)}
}

// PostRecv implements [hw.SRQ].
func (s *SRQ) PostRecv(wrs []hw.RecvWR) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.writer == nil {
		return 0, errSRQClosed
	}
	if freeSlotCount := s.depth - s.posted; freeSlotCount < len(wrs) {
		wrs, err = wrs[:freeSlotCount], errRecvFull
	}
	if n, err = checkRecvs(wrs, s.maxSGEs, err); n > 0 {
		s.writer.Post(wrs[:n], s.ids)
		if s.errorReporter != nil {
			n, err = countAccepted(s.errorReporter, n, err)
		}
		s.posted += n
	}
	return n, err
}

// retire is [recvQueue.retire] for one QP's completions.
func (s *SRQ) retire(completions []hw.Completion, flags hw.CompletionFlags, stats *hw.WorkStats) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	n, totals := 0, recvTotals{}
	for qpn := completions[0].QPN; n < len(completions) && isRecvOf(&completions[n], qpn); n++ {
		completions[n].ID = s.ids[s.writer.Free(format.Tag(completions[n].ID))]
		completions[n].Flags &= flags
		totals = totals.with(&completions[n], stats)
	}
	totals.addTo(stats)
	s.posted -= n
	return n
}

// Close drops the reference to the ring. No QP may still use the SRQ.
func (s *SRQ) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writer = nil
}
