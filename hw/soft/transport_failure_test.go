package soft_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/wireutil"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/hw/soft/internal/transport"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// encodeReset returns the reset packet that quotes bth.
func encodeReset(bth []byte) []byte {
	h := wire.Header{Opcode: wire.UD | wire.SendOnly, PKey: wire.DefaultPKey, QKey: 0x64705253}
	packet := encodePacket(h, len(bth))
	copy(packet[h.Opcode.HeaderSize():], bth)
	return packet
}

// lossReports deliver each kind of report that quotes bth.
var lossReports = map[string]func(target *injectionTarget, bth []byte){
	"ICMP": func(target *injectionTarget, bth []byte) {
		target.handleError(transport.DeliveryError{
			Errno: unix.ECONNREFUSED, SGID: target.gid, DGID: target.peer.gid, UDPPort: wire.UDPPort, Reporter: wire.AddrOf(target.peer.gid),
		}, bth)
		target.net.step()
	},
	"reset": func(target *injectionTarget, bth []byte) { target.inject(target.peer.gid, encodeReset(bth)) },
}

// postAndQuote posts a send, and returns the header of its packet.
func (target *injectionTarget) postAndQuote(tb testing.TB) wire.Header {
	tb.Helper()
	assert.Must(target.qp.PostSend([]hw.SendWR{{}}))(tb)
	return target.sent[0]
}

func bthOf(h wire.Header) []byte { return encodePacket(h, 0)[:wire.BTHSize] }

func TestValidLossReportFailsTheQPAfterTheDelay(t *testing.T) {
	for name, report := range lossReports {
		t.Run(name, func(t *testing.T) {
			target := newInjectionTarget(t, hw.RC)
			report(target, bthOf(target.postAndQuote(t)))
			target.net.runFor(hca.PeerLossDelay - time.Millisecond)
			assert.OK(t, target.qp.Err())
			target.net.runFor(3 * time.Millisecond)
			assert.Error(t, target.qp.Err(), hw.ErrPeerLost, "")
			assert.Equal(t, "status", target.poll(t)[0].Status, hw.RetryExceeded)
		})
	}
}

func TestInvalidLossReportIsIgnored(t *testing.T) {
	for name, report := range lossReports {
		for defect, edit := range map[string]func(*wire.Header){
			"other QPN":     func(h *wire.Header) { h.DestQPN ^= 1 },
			"future PSN":    func(h *wire.Header) { h.PSN = ibproto.AddPSN(h.PSN, 1) },
			"past PSN":      func(h *wire.Header) { h.PSN = ibproto.AddPSN(h.PSN, -1) },
			"UC opcode":     func(h *wire.Header) { h.Opcode |= wire.UC },
			"not a request": func(h *wire.Header) { h.Opcode = wire.Acknowledge },
		} {
			t.Run(name+" "+defect, func(t *testing.T) {
				target := newInjectionTarget(t, hw.RC)
				h := target.postAndQuote(t)
				edit(&h)
				report(target, bthOf(h))
				target.net.runFor(2 * time.Second)
				assert.OK(t, target.qp.Err())
			})
		}
	}
	t.Run("reset from another host", func(t *testing.T) {
		target := newInjectionTarget(t, hw.RC)
		target.inject(hw.GID{0xfd, 9}, encodeReset(bthOf(target.postAndQuote(t))))
		target.net.runFor(2 * hca.PeerLossDelay)
		assert.OK(t, target.qp.Err())
	})
}

// The peer has no receive posted, so only its RNR NAKs and its ACKs of probes arrive.
func TestLivePeerCancelsLossReport(t *testing.T) {
	for name, report := range lossReports {
		t.Run(name, func(t *testing.T) {
			target := newInjectionTarget(t, hw.RC)
			report(target, bthOf(target.postAndQuote(t)))
			target.net.runFor(hca.PeerLossDelay / 2)
			target.net.partitioned = false
			target.net.runFor(2 * hca.PeerLossDelay)
			assert.OK(t, errors.Join(target.qp.Err(), target.peer.qp.Err()))
			assert.Equal(t, "the peer's completions", len(target.peer.poll(t)), 0)
		})
	}
}

func TestResetsAreRateLimited(t *testing.T) {
	const requestCount = 3000
	target := newInjectionTarget(t, hw.RC)
	h := target.newHeader(wire.WriteOnly, 8)
	for i := range requestCount {
		h.DestQPN = target.qp.Num() ^ hw.QPN(i+1)
		target.enqueue(target.peer.gid, encodePacket(h, 8))
	}
	target.net.step()
	assert.Equal(t, "resets", len(target.sent), 1024)
	assert.Equal(t, "opcode and QPN", []any{target.sent[0].Opcode, target.sent[0].DestQPN}, []any{wire.UD | wire.SendOnly, hw.SMIQPN})
	assert.Equal(t, "dropped requests", target.counters(t).NoQP, requestCount)
}

// FuzzLossReport checks that a report fails the QP if and only if it quotes the QP's
// outstanding request. mutation is XORed into that request's BTH.
func FuzzLossReport(f *testing.F) {
	for _, mutation := range [][]byte{make([]byte, 12), make([]byte, 11), {7: 1, 11: 0}, {11: 1}, {0x60, 15: 0}, {}} {
		f.Add(true, mutation)
		f.Add(false, mutation)
	}
	f.Fuzz(func(t *testing.T, isReset bool, mutation []byte) {
		target := newInjectionTarget(t, hw.RC)
		original := bthOf(target.postAndQuote(t))
		quote := slices.Clone(mutation[:min(len(mutation), simMTU)])
		for i := range min(len(quote), len(original)) {
			quote[i] ^= original[i]
		}
		lossReports[map[bool]string{true: "reset", false: "ICMP"}[isReset]](target, quote)
		target.net.runFor(2 * hca.PeerLossDelay)

		opcode := wire.Opcode(append(quote, 0)[0])
		isValid := len(quote) >= wire.BTHSize && bytes.Equal(quote[5:8], original[5:8]) && bytes.Equal(quote[9:12], original[9:12]) &&
			wireutil.KindOf(opcode) == wireutil.KindRequest && wireutil.ServiceOf(opcode) == hw.RC
		assert.Equal(t, "the QP failed", target.qp.Err() != nil, isValid)
	})
}

func TestBothQPsReportTheCauseOfAFailure(t *testing.T) {
	const memory = 256 * simMTU
	for name, c := range map[string]struct {
		adjust                       func(requester, responder *hw.QPAttr)
		op                           hw.Opcode
		length, offset, count        int
		status                       hw.Status
		requesterText, responderText string
	}{
		"out of bounds": {nil, hw.OpWrite, 8, memory, 1, hw.RemoteAccessError, "exceeds the region", "exceeds the region"},
		"short receive": {nil, hw.OpSend, 9, 0, 1, hw.RemoteInvalidRequest, "longer than the peer's receive buffer", "at least 9 bytes"},
		"too many reads": {
			func(_, responder *hw.QPAttr) { responder.ResponderResources = 0 }, hw.OpRead, 8, 0, 1,
			hw.RemoteInvalidRequest, "InitiatorDepth is", "ResponderResources is 0",
		},
		"no receive": {
			func(requester, _ *hw.QPAttr) { requester.RNRRetries = 2 }, hw.OpSend, 8, 0, 2,
			hw.RNRRetryExceeded, "no receive posted (RNRRetries is 2", "",
		},
		"RecvPSN too low": {
			func(_, responder *hw.QPAttr) { responder.RecvPSN = ibproto.AddPSN(responder.RecvPSN, -9) }, hw.OpWrite, 8, 0, 1,
			hw.RetryExceeded, "PSN sequence error: the peer expects", "",
		},
		"no acknowledgement": {
			func(requester, _ *hw.QPAttr) { requester.Path.DGID[15] = 9 }, hw.OpWrite, 8, 0, 1,
			hw.RetryExceeded, "for 80ms (Timeout 10ms, Retries 7)", "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newSimNet(1)
			a, b := n.addHost(t).newQP(t, hw.RC, memory), n.addHost(t).newQP(t, hw.RC, memory)
			requester, responder := hw.NewQPAttr(a.endpoint, b.endpoint), hw.NewQPAttr(b.endpoint, a.endpoint)
			if requester.Timeout = 10 * time.Millisecond; c.adjust != nil {
				c.adjust(&requester, &responder)
			}
			assert.OK(t, errors.Join(hw.Connect(a.qp, requester), hw.Connect(b.qp, responder)))
			assert.Must(b.qp.PostRecv([]hw.RecvWR{{SGL: []hw.SGE{b.mr.SGE(0, 8)}}}))(t)
			for range c.count {
				assert.Must(a.qp.PostSend([]hw.SendWR{{Op: c.op, SGL: []hw.SGE{a.mr.SGE(0, c.length)}, Remote: b.mr.Remote().Add(c.offset)}}))(t)
			}
			n.runFor(100 * time.Millisecond)
			assert.Error(t, a.qp.Err(), c.status, c.requesterText)
			if c.responderText != "" {
				assert.Contains(t, fmt.Sprint(b.qp.Err()), c.responderText)
			}
		})
	}
}

func TestResponderNamesTheDefectOfAPacket(t *testing.T) {
	for _, c := range []struct {
		opcode          wire.Opcode
		payload, dmaLen int
		cause           string
	}{
		{wire.WriteFirst, 2 * simMTU, 4 * simMTU, "512 bytes, expected 256"},
		{wire.WriteMiddle, simMTU, 0, "expected the first packet of a message"},
		{wire.WriteOnly, 8, 12, "8 bytes, but 12 bytes of a write of 12 remain"},
		{wire.ReadRequest, 0, 1<<30 + 1, "expected at most 1073741824"},
	} {
		target := newInjectionTarget(t, hw.RC)
		target.inject(target.peer.gid, encodePacket(target.newHeader(c.opcode, c.dmaLen), c.payload))
		assert.Contains(t, fmt.Sprint(target.qp.Err()), c.cause)
	}
}
