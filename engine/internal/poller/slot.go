package poller

import (
	"fmt"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/readyset"
)

// A Target is what a worker polls: a CQ actor, an alarm or the MAD queues.
type Target interface {
	// Poll does a bounded amount of work without blocking, and reports whether there was
	// any. If arm is set, the worker is about to sleep, and a target without work must
	// clear its slot's ready bit.
	Poll(arm bool) bool
}

// A Slot is one target's ready bit.
type Slot struct {
	pool   *Pool
	index  int // in pool.ready and pool.slots
	cqNum  uint32
	target Target
}

const slotsPerPage = 256

// A slotTable finds a Slot by index without a lock, or by CQ number under mu.
type slotTable struct {
	pages [readyset.Capacity / slotsPerPage]atomic.Pointer[[slotsPerPage]atomic.Pointer[Slot]]

	// mu guards the remaining fields.
	mu          sync.Mutex
	byCQNum     map[uint32]*Slot
	freeIndexes []int
	nextIndex   int // lowest index that has never been used
}

func (t *slotTable) entryAt(index int) *atomic.Pointer[Slot] {
	return &t.pages[index/slotsPerPage].Load()[index%slotsPerPage]
}

func (t *slotTable) lookupCQ(cqNum uint32) *Slot {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byCQNum[cqNum]
}

// NewSlot reserves a slot whose ready bit is set by the completion events of CQ cqNum.
func (p *Pool) NewSlot(cqNum uint32) (*Slot, error) {
	t := &p.slots
	t.mu.Lock()
	defer t.mu.Unlock()

	slot := &Slot{pool: p, cqNum: cqNum}
	switch last := len(t.freeIndexes) - 1; {
	case last >= 0:
		slot.index, t.freeIndexes = t.freeIndexes[last], t.freeIndexes[:last]
	case t.nextIndex == readyset.Capacity:
		return nil, fmt.Errorf("%w: an engine supports at most %d CQs and alarms", hw.ErrLimit, readyset.Capacity)
	default:
		slot.index = t.nextIndex
		t.nextIndex++
		if slot.index%slotsPerPage == 0 {
			t.pages[slot.index/slotsPerPage].Store(new([slotsPerPage]atomic.Pointer[Slot]))
		}
	}
	if t.byCQNum == nil {
		t.byCQNum = map[uint32]*Slot{}
	}
	t.byCQNum[cqNum] = slot
	return slot, nil
}

// Serve makes workers poll target whenever the ready bit is set, and sets the bit.
func (s *Slot) Serve(target Target) {
	s.target = target
	s.pool.slots.entryAt(s.index).Store(s)
	s.Wake()
}

// Wake sets the ready bit and wakes a worker.
func (s *Slot) Wake() {
	s.pool.ready.Add(s.index)
	s.pool.wakeWorker()
}

// ClearReady clears the ready bit.
func (s *Slot) ClearReady() { s.pool.ready.Remove(s.index) }

// BeginInlinePoll records that a goroutine other than a worker is about to poll the
// target, and returns Config.Spin.
func (s *Slot) BeginInlinePoll() time.Duration {
	s.pool.inlinePollCount.Inc()
	return s.pool.Spin
}

// Yield makes each worker that is in a pass call runtime.Gosched after that pass.
func (s *Slot) Yield() { s.pool.yieldCount.Inc() }

// Unregister frees the slot. A later Wake costs the next user of its index one empty poll.
func (s *Slot) Unregister() {
	s.ClearReady()
	t := &s.pool.slots
	t.entryAt(s.index).Store(nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byCQNum, s.cqNum)
	t.freeIndexes = append(t.freeIndexes, s.index)
}
