//go:build verbs && cgo

package verbs_test

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/verbs/internal/ibv"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// exactACKTimeout (134 ms) is encodable, so no rounding lengthens a retry budget.
const exactACKTimeout = 4096 * time.Nanosecond << 15

func getRetryAttributes(attr hw.QPAttr) []any {
	return []any{attr.Timeout, attr.Retries, attr.RNRRetries}
}

// testRetryAttributes checks that each QP uses its own ConnConfig, not the peer's.
func testRetryAttributes(t *testing.T, s *service) {
	active, passive := s.connect(engine.ConnConfig{ACKTimeout: exactACKTimeout, Retries: 3, RNRRetries: 2})
	for conn, expected := range map[*engine.Conn][]any{
		active:  {exactACKTimeout, 3, 2},
		passive: {engine.DefaultKeepAlive / 8, 7, hw.RNRForever},
	} {
		_, attr, err := conn.Query()
		assert.OK(t, err)
		assert.Equal(t, "Timeout, Retries and RNRRetries", getRetryAttributes(attr), expected)
	}
}

// testREQRetryFields checks the attributes that a listener on bare librdmacm gives its QP.
func testREQRetryFields(t *testing.T, s *service) {
	channel := assert.Must(ibv.NewChannel())(t)
	defer channel.Close()
	assert.OK(t, syscall.SetNonblock(channel.FD(), true))
	listener := assert.Must(channel.NewID())(t)
	defer listener.Close()
	assert.OK(t, listener.Listen(netip.AddrPortFrom(netip.IPv4Unspecified(), 0)))

	const ackTimeout = 32 * exactACKTimeout // Large enough that the kernel adds nothing for the adapter's ACK delay.
	address := fmt.Sprint("127.0.0.1:", listener.RouteInfo().Local.Port())
	dialed := enginetest.DialAsync(t, s.client, address, engine.ConnConfig{ACKTimeout: ackTimeout, Retries: 3, RNRRetries: 2})
	var request ibv.CMEvent
	assert.WaitUntil(t, "the REQ", func() (ok bool) {
		request, ok = channel.Next()
		return ok
	})
	defer request.ID.Close()
	var attr hw.QPAttr
	assert.OK(t, errors.Join(request.ID.QueryQPAttr(&attr), request.ID.Reject(nil)))
	assert.Equal(t, "Timeout, Retries and RNRRetries", getRetryAttributes(attr), []any{ackTimeout, 3, hw.RNRForever})
	assert.Error(t, assert.Receive(t, "Dial", dialed).Err, hw.ErrRefused, "")
}

// testRetryBudget checks that a send to a silent peer fails, but not before KeepAlive.
func testRetryBudget(t *testing.T, s *service) {
	const keepAlive = 8 * exactACKTimeout
	active, passive := s.connect(engine.ConnConfig{KeepAlive: keepAlive})
	assert.OK(t, passive.Modify(hw.StateReset, hw.QPAttr{})) // It drops packets, and sends no DREQ.
	side := enginetest.NewConnFixture(t, s.client, active)
	inbox := side.SubscribeRecorder()
	start := time.Now()
	side.PostSends(1)
	inbox.ExpectCompletions(hw.RetryExceeded, 1)
	if elapsed := time.Since(start); elapsed < keepAlive {
		t.Errorf("the send failed after %v, expected at least %v", elapsed, keepAlive)
	}
}
