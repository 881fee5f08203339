package bench

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/dpeng/dpeng/hw"
)

const (
	tickInterval = 50 * time.Millisecond
	// peerErrorTimeout is how long a session with a failed QP waits for the peer's error.
	peerErrorTimeout = 250 * time.Millisecond
)

// A session runs the phases of an endpoint. Client and server call its methods in
// different orders.
type session struct {
	*endpoint
	control     *controlConn
	retransmits uint64    // the port's counter at the end of the previous phase
	timeline    *timeline // of the current measurement; nil unless intervals are recorded

	// These are created in advance, so that waitUntil does not allocate during a phase.
	ticker                               *time.Ticker
	startPhase, checkTimeouts, stopPhase func()
	memStats                             runtime.MemStats
}

func newSession(e *endpoint, c *controlConn) *session {
	w := e.worker
	return &session{endpoint: e, control: c, ticker: time.NewTicker(tickInterval), startPhase: w.startPhase, checkTimeouts: w.checkTimeouts, stopPhase: w.stopPhase}
}

func (s *session) closeInterval() { s.timeline.closeInterval(s.worker) }

// readMallocCount returns the cumulative number of heap allocations of the process.
func (s *session) readMallocCount() uint64 {
	runtime.ReadMemStats(&s.memStats)
	return s.memStats.Mallocs
}

// A waitCondition holds the events of a phase that waitUntil has seen.
type waitCondition struct {
	finished  bool            // the local requests have completed
	peer      *phaseReport    // set when the peer's done message arrives
	interrupt <-chan struct{} // closed to stop the phase early on both sides
}

// waitUntil handles worker events, ticks and control messages until isDone returns true.
// The driver keeps polling meanwhile, because one side may finish long before the other.
func (s *session) waitUntil(ctx context.Context, cond *waitCondition, isDone func() bool) error {
	for !isDone() {
		select {
		case <-s.worker.finished:
			cond.finished = true
		case <-s.ticker.C:
			s.driver.execute(s.checkTimeouts)
			if s.timeline != nil && s.timeline.isIntervalOver() {
				s.driver.execute(s.closeInterval)
			}
		case <-cond.interrupt:
			cond.interrupt = nil
			s.driver.execute(s.stopPhase)
			s.control.Send(message{Kind: kindStop})
		case m, ok := <-s.control.Messages():
			if !ok {
				return s.control.Err()
			}
			if err := s.handleMessage(m, cond); err != nil {
				return err
			}
		case err := <-s.worker.failed:
			return s.diagnoseFailure(err)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (s *session) handleMessage(m message, cond *waitCondition) error {
	if m.Kind == kindStop {
		s.driver.execute(s.stopPhase)
		return nil
	}
	cond.peer = &m.Report
	return m.checkKind(kindDone)
}

// diagnoseFailure returns the most specific cause of the worker's err. It prefers the
// control connection's error: when the peer exits or fails, the QPs may report that
// first, but only as flushed requests.
func (s *session) diagnoseFailure(err error) error {
	if errors.Is(err, ErrMismatch) {
		return err
	}
	if _, deviceErr := s.driver.counters(); errors.Is(deviceErr, hw.ErrNoDevice) {
		return errors.New(deviceErr.Error()) // Not wrapped: a removed device is a failed run, not bad input.
	}
	timeout := time.After(peerErrorTimeout)
	for {
		select {
		case _, ok := <-s.control.Messages():
			if !ok {
				return s.appendQPError(s.control.Err())
			}
		case <-timeout:
			if errors.Is(err, hw.RetryExceeded) || errors.Is(err, errStalled) {
				return fmt.Errorf("%w; %s", s.appendQPError(err), s.connectivityHint())
			}
			return s.appendQPError(err)
		}
	}
}

// appendQPError adds the device's cause for the first failed QP to err, if there is one.
func (s *session) appendQPError(err error) error {
	for i := range s.worker.qps {
		if cause := s.worker.qps[i].qp.Err(); cause != nil {
			return fmt.Errorf("%w; %w", err, cause)
		}
	}
	return err
}

// collectReport waits for the peer.Sent messages to arrive, closes the phase and returns
// the local report. On UC and UD, messages that do not arrive in time count as lost.
func (s *session) collectReport(ph phase, peer *phaseReport) (report phaseReport, err error) {
	w, timeout := s.worker, stallTimeout
	if s.plan.isUnreliable() {
		timeout = lossTimeout(ph.Size)
	}
	expected := peer.Sent
	if s.plan.rxDepth() == 0 || s.plan.Test.IsLatency() {
		expected = 0
	}
	for seen, since := int64(0), clock(); ; time.Sleep(time.Millisecond) {
		s.driver.execute(func() { report.counts = w.counts })
		if report.Received != seen {
			seen, since = report.Received, clock()
		}
		if seen >= expected || clock()-since > timeout || len(w.failed) > 0 {
			break
		}
	}
	s.driver.execute(func() {
		w.closePhase()
		if s.timeline != nil {
			s.closeInterval()
		}
		report.Samples = toBuckets(w.samples)
	})
	switch {
	case len(w.failed) > 0:
		return report, s.diagnoseFailure(<-w.failed)
	case expected > 0 && report.Received != expected && !s.plan.isUnreliable():
		return report, fmt.Errorf("%d messages completed at the peer, but %d arrived", expected, report.Received)
	}
	port, err := s.driver.counters()
	report.Retransmits, s.retransmits = port.Retransmits-s.retransmits, port.Retransmits
	return report, err
}
