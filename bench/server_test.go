package bench

import (
	"errors"
	"net"
	"strings"
	"testing"
	"unicode"

	"github.com/dpeng/dpeng/bench/internal/harness/control"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func encodeLine(m message) string { return string(protocol.Encode(m)) }

func TestServerRejectsInvalidHelloAndContinues(t *testing.T) {
	server := startServer(t, testOptions.open)
	hello := func(p Params) string { return encodeLine(message{Kind: kindHello, Params: p}) }
	for _, c := range []struct{ name, input, expected string }{
		{"garbage", "GET / HTTP/1.1\r\n\r\n", "not dpeng bench"},
		{"oversized line", strings.Repeat("x", protocol.MaxMessageSize), "more than"},
		{"other version", `{"dpeng_bench":99,"kind":7}` + "\n", "version 99, expected 2"},
		{"wrong type", `{"dpeng_bench":2,"message":{"kind":7}}` + "\n", "malformed"},
		{"wrong first message", encodeLine(message{Kind: kindStart}), `expected "hello"`},
		{"negative size", hello(Params{Test: SendBW, Size: -1}), "the size is -1"},
		{"too much memory", hello(Params{Test: SendBW, Size: maxSize, TxDepth: 100, Verify: true}), "MiB"},
		{"too many requests", hello(Params{Test: SendBW, QPs: maxQPs, TxDepth: 1000}), "requests"},
		{"no QPs", hello(Params{Test: SendBW}), "has 0 QPs"},
	} {
		conn, err := net.Dial("tcp", server)
		assert.OK(t, err)
		_, err = conn.Write([]byte(c.input))
		assert.OK(t, err)
		ctl := protocol.Open(conn)
		if _, err := ctl.Receive(t.Context(), replyTimeout); !errors.As(err, new(*control.RemoteError)) || !strings.Contains(err.Error(), c.expected) {
			t.Errorf("%s: error %v, expected a remote error containing %q", c.name, err, c.expected)
		}
		ctl.Close()
	}

	silent, err := net.Dial("tcp", server)
	assert.OK(t, err)
	defer func() { assert.OK(t, silent.Close()) }()
	results, err := runClient(t.Context(), t, server, testOptions.open, Params{Test: SendLat, Iterations: 10})
	if err != nil || len(results) != 1 {
		t.Errorf("the next client has results %v and error %v, expected one result", results, err)
	}
}

func TestServerRejectsPhaseLargerThanBuffers(t *testing.T) {
	server := startServer(t, testOptions.open)
	e, err := openEndpoint(testOptions.open, Params{Test: SendLat, Size: 64}, Adapter{})
	assert.OK(t, err)
	defer func() { assert.OK(t, e.driver.close()) }()
	conn, err := net.Dial("tcp", server)
	assert.OK(t, err)
	ctl := protocol.Open(conn)
	defer ctl.Close()

	assert.OK(t, e.initLocalAddress(ctl.LocalIP()))
	ctl.Send(message{Kind: kindHello, Params: e.plan.Params, Address: e.address})
	_, err = receiveReply(t.Context(), ctl, kindWelcome)
	assert.OK(t, err)
	ctl.Send(message{Kind: kindStart, Phase: phase{Size: 65}})
	if _, err = receiveReply(t.Context(), ctl, kindReady); err == nil || !strings.Contains(err.Error(), "expected size 1 to 64") {
		t.Errorf("error %v, expected an invalid phase error", err)
	}
}

// FuzzMessage decodes a line and checks the plan that a server would derive from it.
func FuzzMessage(f *testing.F) {
	for _, p := range []Params{
		{Test: SendBW, Type: hw.UD, AllSizes: true, Verify: true},
		{Test: WriteBW, QPs: 7, SignalEvery: 48, Verify: true},
		{Test: ReadBW, Size: maxSize, PostList: 3, TxDepth: 5},
		{Test: AtomicLat},
	} {
		f.Add(protocol.Encode(message{Kind: kindHello, Params: p}))
	}
	f.Add([]byte(`{"dpeng_bench":2,"error":{"text":"\u001b[2J"}}`))
	f.Fuzz(func(t *testing.T, line []byte) {
		m, err := protocol.Decode(line)
		if err != nil {
			if strings.ContainsFunc(err.Error(), unicode.IsControl) {
				t.Fatalf("the error is unsafe to print: %q", err)
			}
			return
		}
		p, err := planFor(m.Params)
		if err != nil {
			return
		}
		if p.bufferBytes() <= 0 || p.bufferBytes() > maxMemory || p.totalQueueDepth() > maxRequests {
			t.Fatalf("%+v is out of bounds", p)
		}
		if again, err := planFor(p.Params); err != nil || again.Params != p.Params {
			t.Fatalf("the server would plan %+v (%v) for %+v", again, err, p)
		}
		for _, size := range p.sizes {
			list, every := p.batchSizes(size)
			if min(list, every) < 1 || max(list, every) > p.TxDepth || max(list, every)%min(list, every) != 0 {
				t.Fatalf("lists of %d, signaled every %d, would stall at depth %d", list, every, p.TxDepth)
			}
		}
	})
}
