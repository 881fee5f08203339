package stream

import (
	"cmp"
	"encoding/binary"
	"fmt"

	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
)

const (
	// callDepth is the most work requests posted for reads, writes and atomics.
	callDepth = 128
	// callIDFlag marks the IDs of those work requests. The other bits are the slot index.
	callIDFlag = 1 << 63
	wordSize   = 8

	// On the software HCA, canceling a call copies the data of its posted work requests.
	// To bound that copy, a call is posted in chunks of at most softwareChunkSize bytes,
	// and a connection has at most softwarePostedLimit bytes of them posted.
	softwareChunkSize   = 1 << 20
	softwarePostedLimit = 4 << 20
)

// A Request is a read, write or atomic. The exported fields are those of [hw.SendWR].
type Request struct {
	Op               hw.Opcode
	Local            hw.SGE // unused by an atomic
	Remote           hw.Remote
	Operand, Compare uint64

	staging pool.Buffer // contains Local, if that is the connection's memory
}

// A call is the state of one Do, Send or staged transfer. It is reused once returned is
// set and pendingCount is zero. Conn.mu guards all fields but signal.
type call struct {
	Request
	signal
	position     uint64 // index in callQueue.queue; for a Send, the stream position of the message's end
	queued       bool   // has chunks left to post
	postedLength int    // bytes of Local that have been posted
	pendingCount int    // work requests that have not completed; 1 for an unacknowledged Send
	finished     bool   // original and err are final
	returned     bool   // the calling goroutine no longer uses the call
	original     uint64 // the result of an atomic
	err          error
}

// recycleCall frees k and its staging buffer, unless its goroutine or the QP still uses it.
func (c *Conn) recycleCall(k *call) {
	if k.returned && k.pendingCount == 0 {
		_ = c.stagingPool.Put(k.staging) // Only k owns the buffer, so this is its only Put.
		k.Request = Request{}
		c.calls.free = append(c.calls.free, k)
	}
}

// checkRequest returns the errors that would otherwise fail the QP.
func (c *Conn) checkRequest(r *Request) error {
	length, required := len(r.Local.Buf), hw.Access(0)
	if r.Op == hw.OpRead {
		required = hw.LocalWrite
	} else if r.Op.IsAtomic() {
		length = wordSize
	}
	switch {
	case length > c.maxMessageSize:
		return fmt.Errorf("%w: %v of %d bytes, but the device supports at most %d", hw.ErrLimit, r.Op, length, c.maxMessageSize)
	case length > r.Remote.Limit():
		return fmt.Errorf("%w: %v of %d bytes at %#x, but the peer's region has %d bytes left", hw.ErrInvalid, r.Op, length, r.Remote.Addr, r.Remote.Limit())
	case r.Op.IsAtomic() && r.Remote.Addr%wordSize != 0:
		return fmt.Errorf("%w: %v at address %#x, expected a multiple of 8", hw.ErrInvalid, r.Op, r.Remote.Addr)
	case len(r.Local.Buf) == 0:
		return nil
	}
	if err := c.domain.CheckSGE(r.Local, required); err != nil {
		return cmp.Or(c.Err(), err) // Closing the engine deregisters every region.
	}
	return nil
}

// Do executes r, and returns the original value of an atomic's target. When it returns,
// the device no longer uses r.Local.
func (c *Conn) Do(cancel <-chan struct{}, r Request) (original uint64, err error) {
	if err := c.checkRequest(&r); err != nil {
		return 0, err
	}
	return c.execute(cancel, r)
}

// execute is Do without checkRequest. If it returns an error, it has taken ownership of
// r.staging.
func (c *Conn) execute(cancel <-chan struct{}, r Request) (original uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &c.calls
	k := s.allocate()
	k.Request = r
	if isClosed(cancel) {
		c.finishCall(k, ErrCanceled)
	} else if err := c.getStateError(); err != nil {
		c.finishCall(k, err)
	} else {
		k.queued, k.position = true, s.dequeueCount+uint64(s.queue.Len())
		s.queue.Push(k)
		// Woken goroutines are about to add requests of their own. The last of them to run
		// posts all requests with one doorbell: see wait.
		if c.waitPolicy.wokenCount == 0 || s.queue.Len() >= batchSize {
			c.post()
		}
	}
	for !k.finished {
		if !c.wait(&k.signal, cancel) {
			c.cancelCall(k)
		}
	}
	if original, err = k.original, k.err; err == nil {
		k.staging = pool.Buffer{}
	}
	k.returned = true
	c.recycleCall(k)
	return original, err
}

// addCalls adds to the poster's batch the chunks for which the send queue has capacity.
func (c *Conn) addCalls() {
	s, p := &c.calls, &c.poster
	for p.wrCount < batchSize && s.inflightCount() < len(s.slots) {
		k := s.peek()
		if k == nil {
			return
		}
		index, local := s.postedCount%callDepth, k.Local
		if local.Buf = local.Buf[k.postedLength:]; len(local.Buf) > s.chunkSize {
			local.Buf = local.Buf[:s.chunkSize]
		}
		length := len(local.Buf)
		if s.postedBytes+length > s.postedLimit {
			return
		}
		if k.Op.IsAtomic() {
			local = hw.SGE{Buf: s.atomicResult(index), LKey: c.out.lkey}
		}
		wr := p.addWR(callIDFlag|index, k.Op, local)
		wr.Remote, wr.Operand, wr.Compare = k.Remote.Add(k.postedLength), k.Operand, k.Compare

		s.slots[index], s.postedCount, s.postedBytes = slot{k, length}, s.postedCount+1, s.postedBytes+length
		k.pendingCount++
		if k.postedLength += length; k.postedLength == len(k.Local.Buf) {
			s.dequeue(k)
		}
	}
}

// flushRejected completes the calls' work requests that the QP did not accept.
func (c *Conn) flushRejected(rejected []hw.SendWR) {
	for _, wr := range rejected {
		if wr.ID&callIDFlag != 0 {
			c.completeChunk(&hw.Completion{ID: wr.ID, Status: hw.Flushed})
		}
	}
}

func (c *Conn) completeChunk(completion *hw.Completion) {
	s, index := &c.calls, completion.ID&^callIDFlag
	k := s.slots[index].call
	s.postedBytes -= s.slots[index].length
	s.slots[index], s.completedCount = slot{}, s.completedCount+1
	k.pendingCount--

	switch {
	case k.finished:
	case completion.Status != hw.Success:
		k.err = c.getPostedCallError()
	case k.Op.IsAtomic():
		k.original = binary.NativeEndian.Uint64(s.atomicResult(index))
	}
	if k.pendingCount == 0 && !k.queued {
		c.finishCall(k, k.err)
	}
	c.recycleCall(k)
	c.reportProgress()
}

// finishCall sets k's result and wakes its goroutine, unless k has finished already.
func (c *Conn) finishCall(k *call, err error) {
	if !k.finished {
		k.finished, k.err = true, err
		c.notify(&k.signal)
	}
}
