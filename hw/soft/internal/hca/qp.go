package hca

import (
	"fmt"
	"iter"

	"go.uber.org/atomic"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/mpsc"
)

// QPConfig describes the device's side of a QP.
type QPConfig struct {
	Type           hw.QPType
	PD             PD
	Size           hw.QPSize
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ
}

// A QP is the device's side of a queue pair. Links read its exported fields.
type QP struct {
	// QPConfig.Type is the transport service, which for a special QP is UD.
	QPConfig
	Kind      hw.QPType // the type that the QP was created with
	Num       hw.QPN
	State     hw.State
	Attr      hw.QPAttr
	Peer      format.Address // Attr.Path, resolved
	Transport Transport      // nil before RTR and after a failure

	hca   *HCA
	cause error // see Err
	requester
	responder

	groups    []hw.GID
	groupLink MulticastLink

	scheduled       bool // is in hca.ready
	doorbellNode    mpsc.Node[*QP]
	doorbellPending atomic.Bool // is in hca.pendingDoorbells
	failed          atomic.Bool // is in StateError
}

// NewQP returns a QP in RESET. It needs SetRings before it leaves that state.
func (h *HCA) NewQP(cfg QPConfig) (*QP, error) {
	if h.qps.count >= MaxQPs {
		return nil, fmt.Errorf("%w: the device supports at most %d QPs", hw.ErrLimit, MaxQPs)
	}
	q := &QP{QPConfig: cfg, Kind: cfg.Type, hca: h}
	q.Type = min(cfg.Type, hw.UD)
	q.Num, q.doorbellNode.Value = hw.QPN(h.qps.add(q)), q
	q.controls = make([]format.Control, memutil.CeilPow2(cfg.Size.SendDepth))
	q.segments = make([]format.Segment, cfg.Size.RecvSGEs)
	return q, nil
}

// SetRings gives a QP in RESET its empty rings. recv is nil if it has an SRQ.
func (q *QP) SetRings(send format.SendReader, recv format.RecvReader) {
	q.requester = requester{sendRing: send, controls: q.controls, fetchTag: send.FirstTag()}
	q.responder = responder{recvRing: recv, recvPD: q.PD, segments: q.segments}
	if q.SRQ != nil {
		q.recvRing, q.recvPD = q.SRQ.Reader, q.SRQ.PD
	}
}

// Destroy flushes the QP and frees its number.
func (q *QP) Destroy() {
	q.reset()
	q.hca.qps.remove(uint32(q.Num))
}

// QP returns the QP with a number, or nil.
func (h *HCA) QP(num hw.QPN) *QP { return h.qps.get(uint32(num)) }

// QPs yields every QP.
func (h *HCA) QPs() iter.Seq[*QP] { return h.qps.all() }

// Doorbell processes the send queue on the caller's goroutine, or queues the QP for the
// holder of the lock. The caller does not hold the lock.
func (q *QP) Doorbell(value uint64) {
	if q.sendRing.IsValidDoorbell(value) {
		q.processOrQueue()
	}
}

// RecvPosted flushes receives that were posted to a failed QP. They ring no doorbell, and
// hardware finds them by scanning. The caller does not hold the lock.
func (q *QP) RecvPosted() {
	if q.failed.CompareAndSwap(true, true) { // The CAS orders the post before this load.
		q.processOrQueue()
	}
}

func (q *QP) processOrQueue() {
	h := q.hca
	if h.mu.TryLock() {
		q.processQueues()
		h.Unlock()
		return
	}
	if !q.doorbellPending.Swap(true) {
		h.pendingDoorbells.Push(&q.doorbellNode)
	}
	if h.mu.TryLock() { // The holder may have unlocked before the Push.
		h.Unlock()
	}
}

// Schedule queues the QP for a call to Transmit from a later poll, after the QPs that are
// already queued.
func (q *QP) Schedule() {
	if !q.scheduled {
		q.scheduled = true
		q.hca.ready.Push(q)
		q.hca.wakePoller()
	}
}

// Resume is Schedule for a timer: it calls Transmit at once.
func (q *QP) Resume() { q.processQueues() }

// processQueues transmits or flushes the posted requests, according to the QP's state.
func (q *QP) processQueues() {
	switch q.State {
	case hw.StateRTS, hw.StateSQD:
		q.hca.window.clear()
		q.Transport.Transmit()
	case hw.StateSQE:
		q.flushSends()
	case hw.StateError:
		q.flushSends()
		q.flushRecvs()
	default:
	}
}
