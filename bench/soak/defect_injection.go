package soak

import (
	"slices"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
)

// A Defect is an error that a soak injects to test its own detection. The checks do not
// know about the injection.
type Defect string

// The defects.
const (
	DefectFlip   Defect = "flip"   // flips one bit of one message
	DefectLose   Defect = "lose"   // discards one completion
	DefectDouble Defect = "double" // delivers one completion twice
	DefectLeak   Defect = "leak"   // leaks a memory region for each connection
)

var defects = []Defect{DefectFlip, DefectLose, DefectDouble, DefectLeak}

func (d Defect) isValid() bool { return d == "" || slices.Contains(defects, d) }

// A defectInjector counts the opportunities to inject a defect.
type defectInjector struct{ atomic.Uint64 }

// shouldInject returns true for the 100th opportunity only, when the load is under way.
func (i *defectInjector) shouldInject() bool { return i.Inc() == 100 }

// deliveryCount returns how many times to handle wc: once, unless a defect is injected.
func (c *connection) deliveryCount(wc *hw.Completion) int {
	switch n := c.node; {
	case n.Defect == DefectLose && wc.Status == hw.Success && n.injector.shouldInject():
		return 0
	case n.Defect == DefectDouble && n.injector.shouldInject():
		return 2
	}
	return 1
}

func (c *connection) injectBitFlip() {
	if s := &c.round.ops[0]; c.node.Defect == DefectFlip && s.size > 0 && c.node.injector.shouldInject() {
		c.memory.Bytes()[s.offset+s.size/2] ^= 1
	}
}

func (c *connection) injectLeak() {
	if c.node.Defect == DefectLeak {
		_, _ = c.node.engine.Alloc(c.round.bufferSize, hw.LocalWrite) // A failed allocation leaks nothing.
	}
}
