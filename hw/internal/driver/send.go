package driver

import (
	"fmt"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

var errSendFull = fmt.Errorf("%w: the send queue has no free slot until a signaled request has completed and been polled", hw.ErrQueueFull)

const (
	commonFlags   = hw.Unsignaled | hw.Inline | hw.Fence | hw.Solicited
	checksumFlags = hw.FillIPCsum | hw.FillL4Csum
)

type sendQueue struct {
	workQueue
	writer format.SendWriter
	posted []postedSend // by request number
	stats  sendStats
}

// A postedSend holds the fields of a request that its completion needs.
type postedSend struct {
	id     uint64
	length uint32
	op     hw.Opcode
}

// PostSend implements [hw.QP].
func (q *QP) PostSend(wrs []hw.SendWR) (n int, err error) {
	q.send.mu.Lock()
	if n = 1; len(wrs) != 1 || !q.postSingle(wrs) {
		n, err = q.post(wrs)
	}
	q.send.mu.Unlock()
	return n, err
}

// postSingle is post for one request that passes isFastPathWR and cannot be rejected. It
// reports whether it posted the request.
func (q *QP) postSingle(wrs []hw.SendWR) bool {
	s, wr := &q.send, &wrs[0]
	if freeSlotCount, _ := s.countFreeSlots(1); freeSlotCount == 0 || s.errorReporter != nil || !isFastPathWR(wr, q.fastPathOps, q.maxMessage) || s.cq.reserve(1) == 0 {
		return false
	}
	s.slotsFrom(0)[0].record(wr, len(wr.SGL[0].Buf))
	s.stats.bytes += uint64(len(wr.SGL[0].Buf))
	s.countPost(1)
	s.writer.Post(wrs, uint16(s.head))
	s.head++
	s.stats.requests++
	return true
}

func (q *QP) post(wrs []hw.SendWR) (int, error) {
	s := &q.send
	n, err := s.countFreeSlots(len(wrs))
	for i := 0; i < n; i++ {
		fastPathCount, bytes := recordFastPathWRs(s.slotsFrom(i), wrs[i:n], q.fastPathOps, q.maxMessage)
		s.stats.bytes += bytes
		if i += fastPathCount; i == n {
			break
		}
		length, checkErr := q.checkSendWR(&wrs[i])
		if checkErr != nil {
			n, err = i, checkErr
			break
		}
		s.slotsFrom(i)[0].record(&wrs[i], length)
		s.stats.bytes += uint64(length)
	}
	recordedCount := n
	if n, err = s.reserveCQEntries(n, err); n > 0 {
		s.countPost(n)
		s.writer.Post(wrs[:n], uint16(s.head))
		if s.errorReporter != nil {
			n, err = s.releaseRejected(n, err)
		}
	}
	if n < recordedCount {
		s.subtractRejectedBytes(n, recordedCount)
	}
	s.head += uint32(n)
	s.stats.requests += uint64(n)
	return n, err
}

// slotsFrom returns the slots from that of the current post's request i to the end of the
// array.
func (s *sendQueue) slotsFrom(i int) []postedSend {
	return s.posted[(int(s.head)+i)&(len(s.posted)-1):]
}

func (s *postedSend) record(wr *hw.SendWR, length int) {
	s.id, s.length, s.op = wr.ID, uint32(length), wr.Op
}

// An opSet has a bit for each opcode.
type opSet uint8

// isFastPathWR reports whether wr has one SGE, is not inline, and is valid without further
// checks.
func isFastPathWR(wr *hw.SendWR, ops opSet, maxMessage int) bool {
	return len(wr.SGL) == 1 && len(wr.SGL[0].Buf) <= maxMessage && ops>>wr.Op&1 != 0 && wr.Flags&^(commonFlags&^hw.Inline) == 0
}

// recordFastPathWRs records the leading requests that pass isFastPathWR in slots, and
// returns their number and total bytes.
func recordFastPathWRs(slots []postedSend, wrs []hw.SendWR, ops opSet, maxMessage int) (n int, bytes uint64) {
	wrs = wrs[:min(len(wrs), len(slots))]
	for i := range wrs {
		wr := &wrs[i]
		if !isFastPathWR(wr, ops, maxMessage) {
			return i, bytes
		}
		slots[i].record(wr, len(wr.SGL[0].Buf))
		bytes += uint64(len(wr.SGL[0].Buf))
	}
	return len(wrs), bytes
}

// checkSendWR returns the length of wr, or why wr is invalid.
func (q *QP) checkSendWR(wr *hw.SendWR) (int, error) {
	length, ok := measureSGL(wr.SGL, q.send.maxSGEs, q.maxMessage)
	inline := wr.Flags&hw.Inline != 0
	switch {
	case !q.typ.Supports(wr.Op):
		return 0, fmt.Errorf("%w: a %v QP cannot post %v", hw.ErrInvalid, q.typ, wr.Op)
	case q.ops>>wr.Op&1 == 0:
		return 0, fmt.Errorf("%w: the device has no %v", hw.ErrInvalid, wr.Op)
	case wr.Flags&^(commonFlags|checksumFlags) != 0:
		return 0, fmt.Errorf("%w: unknown send flags %#x", hw.ErrInvalid, uint8(wr.Flags&^(commonFlags|checksumFlags)))
	case wr.Flags&^q.sendFlags != 0:
		return 0, fmt.Errorf("%w: checksum offload requires a UD QP on a device with CapChecksums", hw.ErrInvalid)
	case !ok:
		return 0, newSGLError(wr.SGL, q.send.maxSGEs, q.maxMessage)
	case inline && wr.Op.IsReadOrAtomic():
		return 0, fmt.Errorf("%w: a %v cannot be inline", hw.ErrInvalid, wr.Op)
	case inline && length > q.inline:
		return 0, fmt.Errorf("%w: %d inline bytes, and the QP was created for at most %d", hw.ErrLimit, length, q.inline)
	case wr.Op.IsAtomic() && (len(wr.SGL) != 1 || length != 8):
		return 0, fmt.Errorf("%w: a %v needs one SGE of 8 bytes", hw.ErrInvalid, wr.Op)
	case q.typ.IsDatagram():
		return length, q.checkDest(wr.Dest)
	}
	return length, nil
}

func (q *QP) checkDest(dest *hw.Dest) error {
	switch {
	case dest == nil || dest.AH == nil:
		return fmt.Errorf("%w: a UD send needs a Dest with an AH", hw.ErrInvalid)
	case dest.QPN >= 1<<24:
		return fmt.Errorf("%w: QPN %#x has more than 24 bits", hw.ErrInvalid, dest.QPN)
	}
	return q.checkDeviceDest(dest)
}

// retire resolves the send completion c. It frees the slots of that request and of the
// unsignaled ones before it, and returns their number.
func (s *sendQueue) retire(c *hw.Completion) uint32 {
	tail := s.tail.Load()
	n := uint32(s.writer.Seq(format.Tag(c.ID))-uint16(tail)) + 1
	request := s.posted[int(tail+n-1)&(len(s.posted)-1)]
	c.ID, c.Op = request.id, request.op
	if c.Status == hw.Success {
		c.Len = request.length
	} else {
		countFailure(&s.cq.stats, c.Status)
	}
	if s.stats.timedAt.Load() != 0 {
		s.finishTiming(tail, n, c.Status)
	}
	s.tail.StoreRelease(tail + n)
	return n
}

// VisitOutstanding calls visit with the index, counted from the QP's last reset, of each
// send request with the given ID whose completion has not been polled. Posts wait meanwhile.
func (q *QP) VisitOutstanding(id uint64, visit func(index uint32)) {
	s := &q.send
	s.mu.Lock()
	defer s.mu.Unlock()
	for index := s.tail.Load(); index != s.head; index++ {
		if s.posted[int(index)&(len(s.posted)-1)].id == id {
			visit(index)
		}
	}
}
