//go:build verbs && cgo

package verbs_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// A service is a server engine listening on loopback, and a client engine on the same device.
type service struct {
	t              *testing.T
	client, server *engine.Engine
	listener       *engine.Listener
}

func openEngine(t *testing.T, name string) *engine.Engine {
	t.Helper()
	return enginetest.Open(t, engine.Config{Device: name, Direct: *direct})
}

func newService(t *testing.T, name string, cfg engine.ListenConfig) *service {
	t.Helper()
	s := &service{t: t, client: openEngine(t, name), server: openEngine(t, name)}
	s.listener = assert.Must(s.server.ListenWith("127.0.0.1:0", cfg))(t)
	return s
}

func (s *service) dial(cfg engine.ConnConfig) <-chan enginetest.DialResult {
	return enginetest.DialAsync(s.t, s.client, s.listener.Addr().String(), cfg)
}

func (s *service) nextRequest() *engine.Request {
	return assert.Must(s.listener.Next(assert.Context(s.t)))(s.t)
}

func (s *service) connect(activeConfig engine.ConnConfig) (active, passive *engine.Conn) {
	s.t.Helper()
	dialed := s.dial(activeConfig)
	passive = assert.Must(s.nextRequest().Accept(engine.ConnConfig{}))(s.t)
	result := assert.Receive(s.t, "Dial", dialed)
	assert.OK(s.t, errors.Join(result.Err, passive.Confirmed(assert.Context(s.t))))
	return result.Conn, passive
}

func TestConnections(t *testing.T) {
	name := findDevice(t).Name
	if assert.Must(findDevice(t).Ports())(t)[0].LinkLayer != hw.Ethernet {
		t.Skip("a loopback address maps to the device's own address only on RoCE")
	}
	t.Run("librdmacm opens its permanent descriptors", func(t *testing.T) { newService(t, name, engine.ListenConfig{}) })
	for title, test := range map[string]func(*testing.T, *service){
		"accept": testAccept, "reject": testReject, "no listener": testNoListener, "dial cancellation": testDialCancellation,
		"disconnect": testDisconnect, "backlog": testBacklog, "bad addresses": testBadAddresses,
		"retry attributes": testRetryAttributes, "retry fields of the REQ": testREQRetryFields, "retry budget": testRetryBudget,
	} {
		t.Run(title, func(t *testing.T) {
			hwtest.CheckLeaks(t)
			test(t, newService(t, name, engine.ListenConfig{Backlog: 2}))
		})
	}
}

// embedInPointerObject returns text as a slice of an object that contains a Go pointer. cgo
// panics if such a slice is passed to C as a void pointer.
func embedInPointerObject(text string) []byte {
	object := new(struct {
		array [hw.MaxAcceptData]byte
		slice []byte
	})
	object.slice = append(object.array[:0], text...)
	return object.slice
}

func testAccept(t *testing.T, s *service) {
	requestData, acceptData := embedInPointerObject(strings.Repeat("?", hw.MaxRequestData)), embedInPointerObject(strings.Repeat("!", hw.MaxAcceptData))
	dialed := s.dial(engine.ConnConfig{PrivateData: requestData, ResponderResources: 9, InitiatorDepth: 3})
	request := s.nextRequest()
	assert.Equal(t, "the request's parameters", request.Offer, hw.Offer{PrivateData: requestData, ResponderResources: 9, InitiatorDepth: 3})
	passive := assert.Must(request.Accept(engine.ConnConfig{PrivateData: acceptData, InitiatorDepth: 5}))(t)
	result := assert.Receive(t, "Dial", dialed)
	assert.OK(t, result.Err)
	active := result.Conn
	assert.Equal(t, "the reply's parameters", active.Peer(), hw.Offer{PrivateData: acceptData, ResponderResources: 3, InitiatorDepth: 5})
	assert.Equal(t, "addresses", [2]netip.AddrPort{passive.RemoteAddr(), passive.LocalAddr()}, [2]netip.AddrPort{active.LocalAddr(), active.RemoteAddr()})

	a, b := enginetest.NewConnFixture(t, s.client, active), enginetest.NewConnFixture(t, s.server, passive)
	inboxA, inboxB := a.SubscribeRecorder(), b.SubscribeRecorder()
	copy(a.MR.Bytes(), "by send!")
	b.PostRecvs(1)
	a.PostSends(2)
	inboxA.ExpectCompletions(hw.Success, 2)
	inboxB.ExpectCompletions(hw.Success, 1)
	assert.Must(b.QP.PostSend(b.MakeSendWRs(hw.OpRead, a.MR.Remote(), 3)))(t)
	inboxB.ExpectCompletions(hw.Success, 3)
	assert.Equal(t, "the data sent and read", string(b.MR.Bytes()[:8])+string(b.MR.Bytes()[64:72]), "by send!by send!")
}

func testReject(t *testing.T, s *service) {
	dialed := s.dial(engine.ConnConfig{})
	assert.OK(t, s.nextRequest().Reject(embedInPointerObject("busy")))
	err := assert.Receive(t, "Dial", dialed).Err
	assert.Error(t, err, hw.ErrRefused, "")
	rejection, _ := errors.AsType[*hw.RejectError](err)
	assert.Equal(t, "the reason", rejection.PrivateData, append([]byte("busy"), make([]byte, hw.MaxRejectData-4)...))
}

func testNoListener(t *testing.T, s *service) {
	assert.OK(t, s.listener.Close())
	assert.Error(t, assert.Err(s.listener.Next(assert.Context(t))), hw.ErrClosed, "")
	assert.Error(t, assert.Receive(t, "Dial", s.dial(engine.ConnConfig{})).Err, hw.ErrNoListener, "")
}

func testDialCancellation(t *testing.T, s *service) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	dialed := make(chan error)
	go func() { dialed <- assert.Err(s.client.Dial(ctx, s.listener.Addr().String())) }()
	request := s.nextRequest()
	cancel()
	assert.Error(t, assert.Receive(t, "Dial", dialed), context.Canceled, "")
	late, err := request.Accept(engine.ConnConfig{})
	if err == nil { // The client's REJ had not arrived yet.
		err = late.Confirmed(assert.Context(t))
	}
	if err == nil || errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("Accept of a canceled request: the error is %v, expected a rejection", err)
	}
	assert.Error(t, assert.Receive(t, "Dial", s.dial(engine.ConnConfig{Timeout: 200 * time.Millisecond})).Err, hw.ErrTimeout, "")
}

func testDisconnect(t *testing.T, s *service) {
	for _, byClient := range []bool{true, false} {
		closing, other := s.connect(engine.ConnConfig{})
		e := s.server
		if !byClient {
			closing, other, e = other, closing, s.client
		}
		side := enginetest.NewConnFixture(t, e, other)
		inbox := side.SubscribeRecorder()
		side.PostRecvs(1, 2)
		assert.OK(t, closing.Close())
		assert.Receive(t, "the connection to close", other.Done())
		assert.Error(t, other.Err(), hw.ErrDisconnected, "")
		inbox.ExpectCompletions(hw.Flushed, 1, 2)
	}
}

// testBacklog dials Backlog+1 times, and then closes the listener.
func testBacklog(t *testing.T, s *service) {
	results := make(chan error, 3)
	for range cap(results) {
		go func() { results <- (<-s.dial(engine.ConnConfig{Timeout: assert.Timeout})).Err }()
	}
	assert.Error(t, assert.Receive(t, "the Dial beyond the backlog", results), hw.ErrRefused, "")
	assert.Equal(t, "other dials that have returned", len(results), 0)
	assert.OK(t, s.listener.Close())
	for range 2 {
		assert.Error(t, assert.Receive(t, "a Dial in the backlog", results), hw.ErrRefused, "")
	}
}

func testBadAddresses(t *testing.T, s *service) {
	assert.Error(t, assert.Err(s.client.Listen(fmt.Sprint(":", s.listener.Addr().Port()))), hw.ErrAddrInUse, "")
	assert.Error(t, assert.Err(s.client.Listen("192.0.2.1:0")), hw.ErrInvalid, "not an address of")
	assert.Error(t, assert.Receive(t, "Dial", s.dial(engine.ConnConfig{MTU: 256})).Err, hw.ErrInvalid, "the path's MTU")
}

// TestMADs sends a vendor-class request from a port to itself.
func TestMADs(t *testing.T) {
	hwtest.CheckLeaks(t)
	const class, oui = 0x32, 0x02d9e6
	e := openEngine(t, findDevice(t).Name)
	filter := mad.Filter{Class: class, ClassVersion: 1, OUI: oui}
	client := assert.Must(e.NewAgent(1, filter))(t)
	filter.Methods = []mad.Method{mad.Get}
	server := assert.Must(e.NewAgent(1, filter))(t)
	assert.Error(t, assert.Err(e.NewAgent(1, filter)), hw.ErrBusy, "another program")

	port := assert.Must(assert.Must(e.Port(1))(t).Info())(t)
	loopbackAddress := func(addr string) mad.Address {
		index := assert.Must(port.ChooseGID(netip.MustParseAddr(addr)))(t)
		self := hw.Endpoint{LinkLayer: port.LinkLayer, LID: port.LID, GID: port.GIDs[index], GIDIndex: uint8(index)}
		return mad.Address{Path: self.PathTo(self), QPN: hw.GSIQPN, QKey: hw.GSIQKey}
	}
	to := loopbackAddress("fd00::1")
	request := mad.New(mad.Header{Class: class, ClassVersion: 1, Method: mad.Get, Attribute: 0x77})
	request.SetOUI(oui)
	copy(request[mad.Size-4:], "ping")

	served := make(chan error, 1)
	go func() {
		received, err := server.Receive(assert.Context(t))
		if err == nil {
			response := received.Response(0)
			copy(response[mad.Size-8:], received.MAD[mad.Size-4:])
			err = server.Send(response, received.From)
		}
		served <- err
	}()
	response := assert.Must(client.Request(assert.Context(t), request, to, mad.Retry{Timeout: assert.Timeout}))(t)
	assert.OK(t, <-served)
	assert.Equal(t, "the echo", string(response.MAD[mad.Size-8:][:4]), "ping")
	if port.LinkLayer == hw.Ethernet {
		assert.Equal(t, "the response's source GID", response.From.DGID, to.DGID)
	}
	_, err := client.Request(assert.Context(t), request, to, mad.Retry{Timeout: 10 * time.Millisecond, Retries: 1})
	assert.Error(t, err, hw.ErrTimeout, "")
	if to := loopbackAddress("10.0.0.1"); wire.AddrOf(to.DGID).Is4() && port.GIDTypes[to.GIDIndex] == hw.GIDRoCEv2 {
		assert.Error(t, assert.Err(client.Request(assert.Context(t), request, to, mad.Retry{})), hw.ErrInvalid, "use an IPv6 GID")
	}
}
