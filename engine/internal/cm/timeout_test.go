package cm

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// These tests run the default timeouts on the virtual clock of package synctest.

const (
	connectTimeout   = 10 * time.Second
	keepAliveTimeout = 20 * time.Second
	probeInterval    = keepAliveTimeout / 5
)

var defaultParams = hw.ConnParams{Timeout: connectTimeout, KeepAlive: keepAliveTimeout}

// acceptWithOutage establishes a connection to a peer that responds to probes, over a network
// that drops every packet for duration, starting after delay.
func (s *fakePeer) acceptWithOutage(delay, duration time.Duration) <-chan error {
	const roundTrip = 2 * time.Millisecond
	start := time.Now().Add(delay)
	isLinkUp := func() bool { return time.Now().Before(start) || time.Since(start) >= duration }
	s.onProbe = func(probe mad.MAD) {
		if isLinkUp() {
			time.AfterFunc(roundTrip, func() {
				if isLinkUp() {
					s.deliver(probe.Response(0), s.from)
				}
			})
		}
	}
	_, ended := s.accept(newREQ(1, 1), defaultParams)
	return ended
}

func TestOutageShorterThanKeepAliveNeverEndsConnection(t *testing.T) {
	// The outage starts between two probes, just before one, or while its response is in flight.
	for _, offset := range []int{-3000, -500, -1, 0, 1, 2, 3, 500} {
		delay := probeInterval + time.Duration(offset)*time.Millisecond
		t.Run(fmt.Sprint("from ", delay), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ended := newFakePeer(t).acceptWithOutage(delay, keepAliveTimeout-time.Microsecond)
				time.Sleep(5 * keepAliveTimeout)
				assert.Equal(t, "Ended callbacks", len(ended), 0)
			})
		})
	}
}

func TestLongOutageEndsConnectionAfterKeepAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, ended := time.Now(), newFakePeer(t).acceptWithOutage(time.Second, time.Hour)
		assert.Error(t, assert.Receive(t, "the Ended callback", ended), hw.ErrTimeout, "within 20s")
		assert.Equal(t, "time to detect the outage", time.Since(start), probeInterval+keepAliveTimeout+maxRetransmitInterval)
	})
}

func TestKeepAliveAppliesOnlyToPeerThatRespondsToProbes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakePeer(t)
		_, ended := s.accept(newREQ(1, 1), defaultParams)
		probe := s.waitForMAD(func(m *mad.MAD) bool { return m.Header().Method == mad.Get })
		time.Sleep(keepAliveTimeout)
		synctest.Wait()
		sentCount := s.countSent()
		time.Sleep(time.Hour)
		assert.Equal(t, "probes after KeepAlive", s.countSent()-sentCount, 0)
		assert.Equal(t, "Ended callbacks", len(ended), 0)

		s.deliver(probe.Response(mad.StatusBadAttribute), s.from)
		assert.Error(t, assert.Receive(t, "the Ended callback", ended), hw.ErrTimeout, "no keep-alive probe")
	})
}

func (s *fakePeer) countSent() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.sent)
}

func TestConnectEndsAtTimeoutOrContextDeadline(t *testing.T) {
	for _, c := range []struct {
		name                 string
		ctxTimeout, expected time.Duration
		sendsMRA             bool
		expectedErr          error
	}{
		{"silent peer", time.Hour, connectTimeout, false, hw.ErrTimeout},
		{"context", 3 * time.Second, 3 * time.Second, false, context.DeadlineExceeded},
		{"MRA extends Timeout", time.Hour, time.Second + connectTimeout, true, hw.ErrTimeout},
		{"MRA does not extend the context", 3 * time.Second, 3 * time.Second, true, context.DeadlineExceeded},
	} {
		t.Run(c.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, start := newFakePeer(t), time.Now()
				ctx, cancel := context.WithTimeout(t.Context(), c.ctxTimeout)
				defer cancel()
				if c.sendsMRA {
					time.AfterFunc(time.Second, func() {
						s.send(&mad.MRA{Remote: receive[*mad.REQ](s).ID, Subject: mad.SubjectREQ, ServiceTimeout: serviceTimeoutCode})
					})
				}
				assert.Error(t, assert.Must(s.manager.Resolve(ctx, peerAddr))(t).Connect(ctx, new(fakeQP), defaultParams), c.expectedErr, "")
				assert.Equal(t, "duration of Connect", time.Since(start), c.expected)
			})
		})
	}
}

func TestUnacceptedRequestIsRejectedAndLeavesTimeWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakePeer(t)
		s.send(newREQ(1, 1))
		request := assert.Must(s.listener.Next(t.Context()))(t)
		time.Sleep(acceptTimeout)
		assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectTimeout)
		assert.Error(t, request.Accept(new(fakeQP), defaultParams), hw.ErrTimeout, "within 1m0s")

		s.send(newREQ(1, 1))
		assert.Equal(t, "reason for a duplicate", receive[*mad.REJ](s).Reason, hw.RejectTimeout)
		time.Sleep(timeWaitPeriod)
		s.accept(newREQ(1, 1), defaultParams)
	})
}
