//go:build verbs && cgo

package verbs

import (
	"time"

	"github.com/dpeng/dpeng/hw"
)

// This file works around differences between Soft-RoCE and an adapter. Soft-RoCE flushes
// receives only on a transition to ERROR, and raises no asynchronous event for a QP.

const (
	// rxeMaxRetries is the largest finite retry count. rxe treats 7 as infinite, which the
	// InfiniBand specification defines only for RNR retries.
	rxeMaxRetries = 6
	// rxeFlushTime is the time allowed for the kernel's task that flushes a QP.
	rxeFlushTime = 100 * time.Microsecond
)

func (d *device) isRXE() bool { return d.sysfs.Driver == "rxe" }

// detectFailedQPs calls detectFailure for the QP of each error completion.
func (d *device) detectFailedQPs(completions []hw.Completion) {
	for i := range completions {
		if completions[i].Status != hw.Success {
			if q := d.qps.get(completions[i].QPN); q != nil {
				q.detectFailure()
			}
		}
	}
}

func (q *qp) detectFailure() {
	if q.failed.Load() {
		return
	}
	first := false
	_ = q.withLock(func() error { // A QP that is closed or cannot be queried has nothing to flush.
		err := q.refreshState()
		first = q.state == hw.StateError && !q.failed.Swap(true)
		return err
	})
	if first {
		q.flushLateReceives()
		if q.queues.SRQ != nil {
			q.handleLastWQE()
		}
	}
}

// flushLateReceives flushes the receives that were posted after the QP entered ERROR.
func (q *qp) flushLateReceives() {
	_ = q.withLock(func() error { // If this fails, Close flushes them.
		if q.state != hw.StateError {
			return nil
		}
		return q.kernel.Modify(q.state, q.state, q.attr)
	})
}

// limitRetriesForRXE caps attr.Retries at rxeMaxRetries, and lengthens attr.Timeout so
// that the retry budget, (Retries+1) × Timeout, does not shrink.
func limitRetriesForRXE(attr hw.QPAttr) hw.QPAttr {
	if attr.Retries > rxeMaxRetries {
		budget := attr.Timeout * time.Duration(attr.Retries+1)
		attr.Timeout, attr.Retries = (budget+rxeMaxRetries)/(rxeMaxRetries+1), rxeMaxRetries
	}
	return attr
}
