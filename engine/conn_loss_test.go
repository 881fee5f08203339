package engine_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"reflect"
	"sync"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

// A lossyNetwork drops or duplicates the MADs that its engines send. mu guards both fields.
type lossyNetwork struct {
	mu         sync.Mutex
	rule       copyRule
	sentCounts map[string]int
}

// A copyRule returns how many copies of a MAD to send, given its kind and the number of
// earlier MADs of that kind.
type copyRule func(kind string, previousCount int) (copies int)

func dropAll(string, int) int { return 0 }

func (n *lossyNetwork) setRule(r copyRule) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.rule = r
}

func (n *lossyNetwork) sentCount(kind string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.sentCounts[kind]
}

func (n *lossyNetwork) countCopies(m *mad.MAD) int {
	kind := "probe"
	if message, err := mad.ParseCM(m); err == nil {
		kind = reflect.TypeOf(message).Elem().Name()
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.sentCounts[kind]++; n.rule == nil {
		return 1
	}
	return n.rule(kind, n.sentCounts[kind]-1)
}

func (n *lossyNetwork) openEngine(tb testing.TB, name string) *engine.Engine {
	tb.Helper()
	cfg := engine.Config{Device: name}
	e := assert.Must(engine.OpenOn(lossyDevice{assert.Must(engine.OpenDevice(cfg))(tb), n}, cfg))(tb)
	tb.Cleanup(func() { enginetest.Close(tb, e) })
	return e
}

type (
	lossyDevice struct {
		hw.Device
		network *lossyNetwork
	}
	lossyPD struct {
		hw.PD
		network *lossyNetwork
	}
	lossyQP struct {
		hw.QP
		network *lossyNetwork
	}
)

func (d lossyDevice) NewPD() (hw.PD, error) {
	pd, err := d.Device.NewPD()
	return lossyPD{pd, d.network}, err
}

func (p lossyPD) NewQP(cfg hw.QPConfig) (hw.QP, error) {
	q, err := p.PD.NewQP(cfg)
	if cfg.Type == hw.GSI {
		q = lossyQP{q, p.network}
	}
	return q, err
}

func (q lossyQP) PostSend(wrs []hw.SendWR) (int, error) {
	for range q.network.countCopies((*mad.MAD)(wrs[0].SGL[0].Buf)) {
		if _, err := q.QP.PostSend(wrs); err != nil {
			return 0, err
		}
	}
	return 1, nil
}

func forEachLossyService(t *testing.T, test func(*testing.T, *service, *lossyNetwork)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		network := &lossyNetwork{sentCounts: map[string]int{}}
		test(t, newService(t, network.openEngine(t, client), network.openEngine(t, server)), network)
	})
}

// expectNoHandshakes waits until neither connection manager has a connection, and fails
// the test if the listener has a surplus request.
func (s *service) expectNoHandshakes() {
	s.tb.Helper()
	assert.WaitUntil(s.tb, "both managers to be empty", func() bool { return s.client.HandshakeCount()+s.server.HandshakeCount() == 0 })
	ctx, cancel := context.WithTimeout(s.tb.Context(), time.Millisecond)
	defer cancel()
	assert.Error(s.tb, assert.Err(s.listener.Next(ctx)), context.DeadlineExceeded, "")
}

// noTimeouts keeps a timeout from masking a missing retransmission.
var noTimeouts = engine.ConnConfig{Timeout: time.Hour, KeepAlive: -1}

func TestHandshakeToleratesLossOrDuplicationOfAnyMessage(t *testing.T) {
	for _, kind := range []string{"REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP"} {
		for fault, copies := range map[string]int{"lost": 0, "duplicated": 2} {
			for _, closer := range []int{0, 1} {
				t.Run(fmt.Sprint(kind, " ", fault, ", closed by side ", closer), func(t *testing.T) {
					t.Parallel()
					forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
						network.setRule(func(k string, previousCount int) int {
							if k == kind && previousCount == 0 {
								return copies
							}
							return 1
						})
						s.exchangeAllCMMessages(network, closer)
						assert.Equal(t, "the fault happened", network.sentCount(kind) > 0, true)
					})
				})
			}
		}
	}
}

// exchangeAllCMMessages connects after an MRA, moves data, disconnects, and has a second request rejected.
func (s *service) exchangeAllCMMessages(network *lossyNetwork, closer int) {
	t := s.tb
	request, dialed := s.startDial(noTimeouts)
	assert.WaitUntil(t, "an MRA", func() bool { return network.sentCount("MRA") > 0 })
	passive := assert.Must(request.Accept(noTimeouts))(t)
	conns := []*engine.Conn{assert.Must(dialed())(t), passive}
	assert.OK(t, passive.Confirmed(assert.Context(t)))
	s.exchangeMessages(conns[0], conns[1])
	assert.OK(t, conns[closer].Close())
	expectTermination(t, conns[1-closer], hw.ErrDisconnected)

	request, dialed = s.startDial(noTimeouts)
	assert.OK(t, request.Reject(nil))
	assert.Error(t, assert.Err(dialed()), hw.ErrRefused, "")
	s.expectNoHandshakes()
}

func TestHandshakeToleratesTenPercentLoss(t *testing.T) {
	const clientCount = 100
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		random := rand.New(rand.NewPCG(1, 2))
		network.setRule(func(string, int) int { return min(random.IntN(10), 1) })
		var dials []<-chan enginetest.DialResult
		for range clientCount {
			dials = append(dials, enginetest.DialAsync(t, s.client, s.address, noTimeouts))
		}
		passives := map[string]*engine.Conn{}
		for range clientCount {
			c := assert.Must(s.listener.AcceptWith(assert.Context(t), noTimeouts))(t)
			passives[c.RemoteAddr().String()] = c
		}
		var remaining []*engine.Conn
		for i, dial := range dials {
			outcome := assert.Receive(t, "Dial to return", dial)
			assert.OK(t, outcome.Err)
			conns := []*engine.Conn{outcome.Conn, passives[outcome.Conn.LocalAddr().String()]}
			s.exchangeMessages(conns[0], conns[1])
			assert.OK(t, conns[i%2].Close())
			remaining = append(remaining, conns[1-i%2])
		}
		for _, c := range remaining {
			expectTermination(t, c, hw.ErrDisconnected)
		}
		s.expectNoHandshakes()
	})
}

// The DREQ arrives before the retransmitted REP. Dial must succeed, and its connection then end.
func TestServerCloseAfterLostREPDisconnectsClient(t *testing.T) {
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		network.setRule(func(kind string, previousCount int) int {
			if kind == "REP" {
				return min(previousCount, 1)
			}
			return 1
		})
		request, dialed := s.startDial(noTimeouts)
		assert.OK(t, assert.Must(request.Accept(noTimeouts))(t).Close())
		expectTermination(t, assert.Must(dialed())(t), hw.ErrDisconnected)
		s.expectNoHandshakes()
	})
}

func TestUnconfirmedConnectionTimesOut(t *testing.T) {
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		request, _ := s.startDial(noTimeouts)
		network.setRule(dropAll)
		passive := assert.Must(request.Accept(engine.ConnConfig{Timeout: 50 * time.Millisecond}))(t)
		assert.Error(t, passive.Confirmed(assert.Context(t)), hw.ErrTimeout, "did not confirm")
	})
}

func TestKeepAliveDetectsDeadPeer(t *testing.T) {
	cfg := engine.ConnConfig{KeepAlive: 600 * time.Millisecond}
	forEachLossyService(t, func(t *testing.T, s *service, network *lossyNetwork) {
		t.Parallel()
		active, passive := s.connect(cfg, cfg)
		assert.WaitUntil(t, "probes for longer than KeepAlive", func() bool { return network.sentCount("probe") >= 12 })
		s.exchangeMessages(active, passive)
		network.setRule(dropAll)
		expectTermination(t, active, hw.ErrTimeout)
		expectTermination(t, passive, hw.ErrTimeout)
	})
}

func TestKeepAliveDetectsRestartedPeer(t *testing.T) {
	network, device := &lossyNetwork{sentCounts: map[string]int{}}, enginetest.NewUDPDeviceName()
	s := newService(t, enginetest.Open(t, engine.Config{Device: enginetest.NewUDPDeviceName()}), network.openEngine(t, device))
	active, _ := s.connect(engine.ConnConfig{KeepAlive: 3 * time.Second}, engine.ConnConfig{})
	network.setRule(dropAll)
	enginetest.Close(t, s.server)
	enginetest.Open(t, engine.Config{Device: device})
	assert.Receive(t, "the connection to end", active.Done())
	assert.Error(t, active.Err(), hw.ErrDisconnected, "no longer knows")
}
