package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A CQ is the device's side of a completion queue.
type CQ struct {
	hca    *HCA
	num    uint32
	writer format.CQWriter

	armed         bool
	solicitedOnly bool
	eventPending  bool // the CQ's completion event has not been read yet
}

// NewCQ returns the CQ that writes through writer. It needs no lock.
func (h *HCA) NewCQ(num uint32, writer format.CQWriter) *CQ {
	return &CQ{hca: h, num: num, writer: writer}
}

// Doorbell arms the CQ. It acquires the HCA's lock.
func (c *CQ) Doorbell(value uint64) {
	c.hca.Lock()
	defer c.hca.Unlock()
	solicitedOnly, hasUnpolledCQEs := c.writer.Arm(value)
	c.solicitedOnly = solicitedOnly && (c.solicitedOnly || !c.armed) // Arming for all completions overrides solicitedOnly.
	c.armed = true
	if hasUnpolledCQEs && !solicitedOnly {
		c.raiseEvent()
	}
}

// Acknowledge records that the CQ's event has been read.
func (c *CQ) Acknowledge() { c.eventPending = false }

func (c *CQ) raiseEvent() {
	c.armed = false
	if !c.eventPending {
		c.eventPending = true
		c.hca.RaiseEvent(hw.EventCompletion, c.num)
	}
}

// A cqeBatch holds completions for one CQ until they are written to its ring together.
type cqeBatch struct {
	cq                  *CQ
	n                   int
	hasSolicitedOrError bool // a completion is solicited or failed
	completions         [batchSize]hw.Completion
	metadata            [batchSize]format.RxMetadata
}

// stage returns n <= batchSize slots for the caller to fill with completions for c.
func (c *CQ) stage(n int) []hw.Completion {
	s := &c.hca.staged
	if s.cq != c || s.n+n > batchSize {
		s.publish()
		s.cq = c
	}
	s.n += n
	return s.completions[s.n-n : s.n]
}

// stageOne returns a zeroed slot for one completion.
func (c *CQ) stageOne(hasSolicitedOrError bool) *hw.Completion {
	completion := &c.stage(1)[0]
	*completion = hw.Completion{}
	if hasSolicitedOrError {
		c.hca.staged.hasSolicitedOrError = true
	}
	return completion
}

// lastMetadata returns the RxMetadata slot of the completion that was staged last.
func (s *cqeBatch) lastMetadata() *format.RxMetadata { return &s.metadata[s.n-1] }

func (s *cqeBatch) publish() {
	if s.n == 0 {
		return
	}
	c := s.cq
	c.writer.Write(s.completions[:s.n], s.metadata[:])
	if s.n == 1 && s.completions[0].Op.IsRecv() {
		c.hca.Prefetcher.PrefetchSpeculatively() // A single receive is usually followed by a reply.
	}
	if c.armed && (s.hasSolicitedOrError || !c.solicitedOnly) {
		c.raiseEvent()
	}
	s.n, s.hasSolicitedOrError = 0, false
}
