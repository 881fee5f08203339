package agent_test

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/agent"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

const oui = 0x123456

var (
	clientFilter = mad.Filter{Class: 0x30, ClassVersion: 1, OUI: oui}
	serverFilter = mad.Filter{Class: 0x30, ClassVersion: 1, OUI: oui, Methods: []mad.Method{mad.Get, mad.Send}}
	longTimeout  = mad.Retry{Timeout: assert.Timeout}
)

func newRequest(method mad.Method, modifier uint32) *mad.MAD {
	m := mad.New(mad.Header{Class: 0x30, ClassVersion: 1, Method: method, Attribute: 0xff01, Modifier: modifier})
	m.SetOUI(oui)
	return m
}

func getPortInfo(t *testing.T, e *engine.Engine) hw.PortInfo {
	t.Helper()
	return assert.Must(assert.Must(e.Port(1))(t).Info())(t)
}

func getAddress(t *testing.T, e *engine.Engine) mad.Address {
	t.Helper()
	info := getPortInfo(t, e)
	path := hw.Endpoint{LinkLayer: info.LinkLayer}.PathTo(hw.Endpoint{LID: info.LID, GID: info.GIDs[0]})
	return mad.Address{Path: path, QPN: hw.GSIQPN, QKey: hw.GSIQKey}
}

// A pair is a client agent, and a server agent on another engine.
type pair struct {
	engines        [2]*engine.Engine
	client, server *agent.Agent
	to             mad.Address
	ctx            context.Context
}

func newPair(t *testing.T, client, server string) *pair {
	t.Helper()
	ctx := assert.Context(t)
	a, b := enginetest.Open(t, engine.Config{Device: client}), enginetest.Open(t, engine.Config{Device: server})
	return &pair{[2]*engine.Engine{a, b}, assert.Must(a.NewAgent(1, clientFilter))(t), assert.Must(b.NewAgent(1, serverFilter))(t), getAddress(t, b), ctx}
}

func forEachPair(t *testing.T, test func(*testing.T, *pair)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) { test(t, newPair(t, client, server)) })
}

// The server responds to the requests in reverse order, and to each twice.
func TestResponsesAreMatchedByTransactionID(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		var requests [20]agent.Message
		var callers sync.WaitGroup
		defer callers.Wait()
		for i := range uint32(len(requests)) {
			callers.Go(func() {
				if actual, err := p.client.Request(p.ctx, newRequest(mad.Get, i), p.to, longTimeout); err != nil || actual.Header().Modifier != i {
					t.Errorf("request %d: response is %v with error %v, expected its own modifier", i, actual.MAD, err)
				}
			})
			requests[len(requests)-1-int(i)] = assert.Must(p.server.Receive(p.ctx))(t)
		}
		for _, r := range requests {
			assert.OK(t, errors.Join(p.server.Send(r.Response(0), r.From), p.server.Send(r.Response(0), r.From)))
		}
	})
}

func TestResponseFromWrongPortIsIgnored(t *testing.T) {
	first, second, third := enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName()
	p := newPair(t, first, second)
	thirdParty := assert.Must(enginetest.Open(t, engine.Config{Device: third}).NewAgent(1, clientFilter))(t)
	served := make(chan error, 1)
	go func() {
		request, err := p.server.Receive(p.ctx)
		if err == nil {
			err = errors.Join(thirdParty.Send(request.Response(mad.StatusBadValue), request.From), p.server.Send(request.Response(0), request.From))
		}
		served <- err
	}()
	assert.Equal(t, "status", assert.Must(p.client.Request(p.ctx, newRequest(mad.Get, 0), p.to, longTimeout))(t).Header().Status, 0)
	assert.OK(t, <-served)
}

func TestRequestIsRetransmittedUntilTimeout(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		_, err := p.client.Request(p.ctx, newRequest(mad.Get, 1), p.to, mad.Retry{Timeout: time.Millisecond, Retries: 2})
		assert.Error(t, err, hw.ErrTimeout, "3 attempts")
		assert.OK(t, p.client.Send(newRequest(mad.Send, 2), p.to))
		first := assert.Must(p.server.Receive(p.ctx))(t)
		for range 2 {
			assert.Equal(t, "the retransmission", assert.Must(p.server.Receive(p.ctx))(t), first)
		}
		assert.Equal(t, "the next request", assert.Must(p.server.Receive(p.ctx))(t).MAD, newRequest(mad.Send, 2))
	})
}

// A write to the mapping would crash the process.
func TestSendDoesNotModifyMAD(t *testing.T) {
	mapReadOnly := func(t *testing.T, m *mad.MAD) *mad.MAD {
		page := assert.Must(unix.Mmap(-1, 0, mad.Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))(t)
		t.Cleanup(func() { assert.OK(t, unix.Munmap(page)) })
		copy(page, m[:])
		assert.OK(t, unix.Mprotect(page, unix.PROT_READ))
		return (*mad.MAD)(page)
	}
	forEachPair(t, func(t *testing.T, p *pair) {
		request, requestErr := mapReadOnly(t, newRequest(mad.Get, 1)), make(chan error)
		go func() {
			requestErr <- assert.Err(p.client.Request(p.ctx, request, p.to, mad.Retry{Timeout: time.Millisecond, Retries: 1 << 20}))
		}()
		assert.Must(p.server.Receive(p.ctx))(t)
		retransmission := assert.Must(p.server.Receive(p.ctx))(t)
		assert.OK(t, p.server.Send(mapReadOnly(t, retransmission.Response(0)), retransmission.From))
		assert.OK(t, <-requestErr)
		assert.OK(t, p.client.Send(request, p.to))
	})
}

func TestGIDIndexSelectsSourceGID(t *testing.T) {
	p := newPair(t, enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName())
	var second hw.GID
	assert.OK(t, second.UnmarshalText([]byte(enginetest.NewUDPDeviceName()[len("udp:"):])))
	p.to.GIDIndex = uint8(assert.Must(assert.Must(p.engines[0].Port(1))(t).Register(second))(t))
	assert.Equal(t, "index", p.to.GIDIndex, 1)
	assert.OK(t, p.client.Send(newRequest(mad.Send, 0), p.to))
	assert.Equal(t, "source", assert.Must(p.server.Receive(p.ctx))(t).From.DGID, second)
}

func TestUnmatchedRequestGetsErrorStatus(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		vendor, version := newRequest(mad.Get, 0), newRequest(mad.Get, 0)
		vendor.SetOUI(oui + 1)
		version[2]++
		for _, m := range []*mad.MAD{newRequest(mad.Set, 0), vendor, version} {
			assert.Equal(t, "status", assert.Must(p.client.Request(p.ctx, m, p.to, longTimeout))(t).Header().Status, mad.StatusBadAttribute)
		}
	})
}

func TestRegistration(t *testing.T) {
	p := newPair(t, enginetest.NewUDPDeviceName(), enginetest.NewUDPDeviceName())
	e := p.engines[1]
	assert.Error(t, assert.Err(e.NewAgent(1, serverFilter)), hw.ErrBusy, "another agent")
	assert.Error(t, assert.Err(e.NewAgent(2, serverFilter)), hw.ErrInvalid, "port 2")
	assert.Error(t, assert.Err(e.NewAgent(1, mad.Filter{Class: 0x30})), hw.ErrInvalid, "OUI")
	assert.Error(t, assert.Err(e.NewAgent(1, mad.Filter{Class: mad.ClassSubnet})), hw.ErrInvalid, "QP0")
	assert.Error(t, assert.Err(e.NewAgent(1, mad.Filter{Class: 9, Methods: []mad.Method{mad.GetResp}})), hw.ErrInvalid, "response")
	assert.Error(t, p.client.Send(mad.New(mad.Header{Class: 9}), p.to), hw.ErrInvalid, "class")
	assert.OK(t, p.server.Close())
	assert.Error(t, p.server.Send(newRequest(mad.Send, 0), p.to), hw.ErrClosed, "")

	next := assert.Must(e.NewAgent(1, serverFilter))(t)
	enginetest.Close(t, e)
	assert.Error(t, assert.Err(next.Receive(p.ctx)), hw.ErrClosed, "")
}

func TestUnreadRequestsAreBounded(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		for i := range uint32(2 * agent.Backlog) {
			assert.OK(t, p.client.Send(newRequest(mad.Send, i), p.to))
			assert.Must(p.client.Request(p.ctx, newRequest(mad.Set, 0), p.to, longTimeout))(t) // The engine still responds.
		}
		for i := range uint32(agent.Backlog) {
			assert.Equal(t, "request", assert.Must(p.server.Receive(p.ctx))(t).Header().Modifier, i)
		}
		assert.OK(t, p.client.Send(newRequest(mad.Send, 9999), p.to))
		assert.Equal(t, "request", assert.Must(p.server.Receive(p.ctx))(t).Header().Modifier, 9999)
	})
}

// getAttribute reads an attribute of the server's port, and returns the response's status.
func (p *pair) getAttribute(t *testing.T, class mad.Class, modifier uint32, attribute mad.Payload) mad.Status {
	t.Helper()
	a := assert.Must(p.engines[0].NewAgent(1, mad.Filter{Class: class, ClassVersion: 1}))(t)
	request, to := mad.New(mad.Header{Class: class, ClassVersion: 1, Method: mad.Get, Modifier: modifier}), p.to
	if request.Put(attribute); class.IsSubnet() {
		to.QPN, to.QKey = hw.SMIQPN, 0
	}
	response := assert.Must(a.Request(p.ctx, request, to, longTimeout))(t)
	response.Read(attribute)
	return response.Header().Status
}

func TestEveryPortRespondsToPortCounters(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		for i := range uint32(3) {
			actual := mad.PortCounters{Port: 1}
			assert.Equal(t, "status", p.getAttribute(t, mad.ClassPerformance, 0, &actual), 0)
			assert.Equal(t, "packets received and sent", [2]uint32{actual.RcvPkts, actual.XmitPkts}, [2]uint32{i + 1, i})
		}
		assert.Equal(t, "status for no port", p.getAttribute(t, mad.ClassPerformance, 0, &mad.PortCounters{Port: 2}), mad.StatusBadValue)
		assert.Equal(t, "status for no attribute", p.getAttribute(t, mad.ClassPerformance, 0, new(mad.PortInfo)), mad.StatusBadAttribute)
	})
}

func TestInfiniBandPortsRespondOnQP0(t *testing.T) {
	fabric := enginetest.NewShmDeviceName()
	p := newPair(t, fabric, fabric+","+enginetest.NewUDPDeviceName())
	info, guid := getPortInfo(t, p.engines[1]), p.engines[1].Info().GUID

	var node mad.NodeInfo
	assert.Equal(t, "status", p.getAttribute(t, mad.ClassSubnet, 0, &node), 0)
	assert.Equal(t, "NodeInfo", node, mad.NodeInfo{
		BaseVersion: 1, ClassVersion: 1, NodeType: 1, Ports: 2, PKeys: 1, LocalPort: 1,
		SystemGUID: guid, NodeGUID: guid, PortGUID: binary.BigEndian.Uint64(info.GIDs[0][8:]),
	})
	var port mad.PortInfo
	assert.Equal(t, "status", p.getAttribute(t, mad.ClassSubnet, 0, &port), 0)
	assert.Equal(t, "PortInfo", port, mad.PortInfo{
		GIDPrefix: 0xfe80 << 48, LID: info.LID, LocalPort: 1, State: hw.PortActive, PhysicalState: 5, MTU: 4096, MaxMTU: 4096, GUIDs: 1,
	})
	assert.Equal(t, "status for no port", p.getAttribute(t, mad.ClassSubnet, 3, &port), mad.StatusBadValue)
}

func TestCallsReturnWhenContextEnds(t *testing.T) {
	forEachPair(t, func(t *testing.T, p *pair) {
		ctx, cancel := context.WithTimeout(p.ctx, 50*time.Millisecond)
		defer cancel()
		assert.Error(t, assert.Err(p.client.Request(ctx, newRequest(mad.Get, 1), p.to, longTimeout)), context.DeadlineExceeded, "")
		assert.Error(t, assert.Err(p.client.Receive(ctx)), context.DeadlineExceeded, "")

		assert.Error(t, assert.Err(p.client.Request(ctx, newRequest(mad.Get, 2), p.to, longTimeout)), context.DeadlineExceeded, "")
		assert.OK(t, p.client.Send(newRequest(mad.Send, 3), p.to))
		for modifier := uint32(0); modifier != 3; {
			if modifier = assert.Must(p.server.Receive(p.ctx))(t).Header().Modifier; modifier == 2 {
				t.Fatal("Request sent a MAD after its context had ended")
			}
		}
	})
}
