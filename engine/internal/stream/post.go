package stream

import (
	"sync"

	"github.com/dpeng/dpeng/hw"
)

const (
	// batchSize is the maximum number of work requests per doorbell.
	batchSize = 32
	// maxBatchesPerPost limits how long one goroutine posts on behalf of others.
	maxBatchesPerPost = 8
	// maxSegmentSize limits one write to the peer's ring, so that the sender's and the
	// receiver's copies overlap in time.
	maxSegmentSize = 64 << 10
)

// Control messages have only an immediate, so their receives need no buffers.
var emptyReceives [recvDepth]hw.RecvWR

// A poster builds batches of work requests.
type poster struct {
	// peerReady is set once the peer's QP is known to be in RTS. The active end knows that
	// when Dial returns, and sets sendInitialMessage to tell the passive end.
	peerReady, sendInitialMessage bool
	credits                       int // control messages for which the peer has posted receives
	inflightMessageCount          int // control messages that are posted and not complete

	busy        bool      // a goroutine is posting, and owns wrs and sges
	batchCount  uint64    // batches that have been handed to the QP
	batchPosted sync.Cond // signaled when batchCount changes; its lock is Conn.mu
	wrCount     int
	wrs         [batchSize]hw.SendWR
	sges        [batchSize]hw.SGE
}

// addWR appends a work request to the batch, and returns it.
func (p *poster) addWR(id uint64, op hw.Opcode, local hw.SGE) *hw.SendWR {
	wr := &p.wrs[p.wrCount]
	*wr = hw.SendWR{ID: id, Op: op}
	if len(local.Buf) > 0 {
		p.sges[p.wrCount] = local
		wr.SGL = p.sges[p.wrCount : p.wrCount+1]
	}
	p.wrCount++
	return wr
}

// post posts every work request that is ready. It releases c.mu during each PostSend.
// Requests that become ready meanwhile are posted by the same goroutine, in the next
// batch.
func (c *Conn) post() {
	p := &c.poster
	for batchCount := 0; !p.busy && p.peerReady && c.failure == nil; batchCount++ {
		if batchCount >= maxBatchesPerPost && p.inflightMessageCount+c.calls.inflightCount() > 0 {
			return // The handler of the next completion posts the remaining requests.
		}
		p.wrCount = 0
		refillCount := c.addControlMessages()
		c.addCalls()
		if p.wrCount == 0 {
			return
		}
		p.busy = true
		c.mu.Unlock()
		n, err := c.postBatch(refillCount)
		c.mu.Lock()
		p.busy, p.batchCount = false, p.batchCount+1
		if p.batchPosted.Broadcast(); err != nil {
			c.fail(err)
			c.flushRejected(p.wrs[n:p.wrCount])
		}
	}
}

// postBatch posts refillCount refills of receives and then the batch. It runs without
// c.mu, and returns the number of send work requests that the QP accepted.
func (c *Conn) postBatch(refillCount int) (int, error) {
	if refillCount > 0 {
		if _, err := c.conn.PostRecv(emptyReceives[:refillCount*refillSize]); err != nil {
			return 0, err
		}
	}
	return c.conn.PostSend(c.poster.wrs[:c.poster.wrCount])
}
