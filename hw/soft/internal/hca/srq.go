package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// An SRQ is the device's side of a shared receive queue.
type SRQ struct {
	Num    uint32
	PD     PD
	Reader format.RecvReader
	Limit  int // raise an event once fewer receives are left
}

// checkLimit raises EventSRQLimit if consuming a receive has left fewer than Limit.
func (s *SRQ) checkLimit(h *HCA) {
	if s.Limit > 0 && s.Reader.Len() < s.Limit {
		s.Limit = 0
		h.RaiseEvent(hw.EventSRQLimit, s.Num)
	}
}
