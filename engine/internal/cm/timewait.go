package cm

import (
	"time"

	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/fifo"
)

const (
	// timeWaitPeriod exceeds the 16 transmissions, 4.3 s apart, of a REQ by Linux.
	timeWaitPeriod = 70 * time.Second
	// timeWaitLimit is the maximum number of records. A duplicate of an evicted REQ reaches
	// the application, and the peer then rejects the REP.
	timeWaitLimit = 4096
)

// timeWait records the REQs of connections that have ended, so that a late duplicate does
// not start a new connection.
type timeWait struct {
	records map[requestKey]timeWaitRecord
	order   fifo.Queue[requestKey]
}

type timeWaitRecord struct {
	expiry time.Time
	rej    *mad.MAD // if the request was rejected
}

func (t *timeWait) add(key requestKey, rej *mad.MAD) {
	if t.records == nil {
		t.records = map[requestKey]timeWaitRecord{}
	}
	if t.order.Len() == timeWaitLimit {
		delete(t.records, t.order.Pop())
	}
	t.order.Push(key)
	t.records[key] = timeWaitRecord{time.Now().Add(timeWaitPeriod), rej}
}

func (t *timeWait) find(key requestKey) (rej *mad.MAD, known bool) {
	if r, ok := t.records[key]; ok && time.Now().Before(r.expiry) {
		return r.rej, true
	}
	return nil, false
}
