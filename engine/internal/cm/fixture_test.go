package cm

import (
	"context"
	"log/slog"
	"net/netip"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/madtransport"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const backlog = 8

var (
	localAddr = netip.MustParseAddrPort("127.0.0.1:7471")
	peerAddr  = netip.MustParseAddrPort("127.0.0.2:7471")
	params    = hw.ConnParams{Timeout: time.Hour}
)

// A fakePeer acts as both the device and a peer with another RDMA stack, for one listening
// manager.
type fakePeer struct {
	hw.Device
	tb       testing.TB
	manager  *Manager
	listener hw.Listener
	deliver  func(*mad.MAD, mad.Address)
	from     mad.Address

	mu      sync.Mutex
	sent    []mad.MAD
	onProbe func(mad.MAD) // if set, it is called with mu held for each probe
}

func newFakePeer(tb testing.TB) *fakePeer {
	tb.Helper()
	s := &fakePeer{tb: tb, from: mad.Address{Path: hw.Path{Global: true, HopLimit: hopLimit, DGID: peerAddr.Addr().As16()}}}
	s.manager = assert.Must(New(s, s, slog.New(slog.DiscardHandler)))(tb)
	s.listener = assert.Must(s.manager.Listen(localAddr, backlog))(tb)
	tb.Cleanup(func() {
		assert.OK(tb, s.listener.Close())
		s.manager.close(0)
		assert.Equal(tb, "remaining state", len(s.manager.conns)+len(s.manager.requests)+len(s.manager.peerQPs)+s.listener.(*listener).pendingCount, 0)
	})
	return s
}

func (*fakePeer) Info() hw.DeviceInfo { return hw.DeviceInfo{Name: "fake", Ports: 1, GUID: 1} }

func (*fakePeer) Port(int) (hw.PortInfo, error) {
	return hw.PortInfo{State: hw.PortActive, LinkLayer: hw.Ethernet, MTU: 2048, LID: 4791, GIDs: []hw.GID{localAddr.Addr().As16()}, PKeys: []uint16{0xffff}}, nil
}

func (s *fakePeer) RegisterMAD(_ int, _ mad.Filter, deliver func(*mad.MAD, mad.Address)) (madtransport.Transport, error) {
	s.deliver = deliver
	return s, nil
}

func (s *fakePeer) Send(m *mad.MAD, to mad.Address, _ mad.Retry) error { return s.Resend(m, to) }

func (s *fakePeer) Resend(m *mad.MAD, _ mad.Address) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sent = append(s.sent, *m)
	if s.onProbe != nil && m.Header().Method == mad.Get {
		s.onProbe(*m)
	}
	return nil
}

func (s *fakePeer) send(message mad.Payload) { s.deliver(mad.NewCM(1, message), s.from) }

// waitForMAD waits until the manager has sent a matching MAD, and discards those before
// it.
func (s *fakePeer) waitForMAD(matches func(*mad.MAD) bool) (m *mad.MAD) {
	s.tb.Helper()
	assert.WaitUntil(s.tb, "a message", func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		for len(s.sent) > 0 {
			if m, s.sent = &s.sent[0], s.sent[1:]; matches(m) {
				return true
			}
		}
		return false
	})
	return m
}

func receive[T mad.Payload](s *fakePeer) (message T) {
	s.tb.Helper()
	s.waitForMAD(func(m *mad.MAD) (ok bool) {
		parsed, _ := mad.ParseCM(m)
		message, ok = parsed.(T)
		return ok
	})
	return message
}

func newREQ(id mad.CommID, qpn hw.QPN) *mad.REQ {
	req := &mad.REQ{ID: id, GUID: 2, QPN: qpn, MTU: 1024}
	req.SetAddrs(peerAddr, localAddr)
	return req
}

// A fakeQP records the attributes of the last Modify.
type fakeQP struct {
	attr hw.QPAttr
	err  error
}

func (*fakeQP) Num() hw.QPN { return 77 }

func (q *fakeQP) Modify(_ hw.State, attr hw.QPAttr) error {
	q.attr = attr
	return q.err
}

// accept establishes a connection for req. It returns the IDs as the peer sends them, and
// a channel that receives the cause of each Ended callback.
func (s *fakePeer) accept(req *mad.REQ, p hw.ConnParams) (mad.IDs, <-chan error) {
	s.tb.Helper()
	s.send(req)
	ended := make(chan error, 2)
	p.Ended = func(cause error) { ended <- cause }
	assert.OK(s.tb, assert.Must(s.listener.Next(s.tb.Context()))(s.tb).Accept(new(fakeQP), p))
	ids := swapIDs(receive[*mad.REP](s).IDs)
	s.send(&mad.RTU{IDs: ids})
	return ids, ended
}

func (s *fakePeer) dial(ctx context.Context, qp *fakeQP) <-chan error {
	h, result := assert.Must(s.manager.Resolve(ctx, peerAddr))(s.tb), make(chan error, 1)
	go func() { result <- h.Connect(ctx, qp, params) }()
	return result
}
