package cm

import (
	"context"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mad"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

func TestUnsupportedREQIsRejected(t *testing.T) {
	s := newFakePeer(t)
	for reason, modify := range map[hw.RejectReason]func(*mad.REQ){
		hw.RejectNoListener:   func(r *mad.REQ) { r.ServiceID++ },
		hw.RejectBadTransport: func(r *mad.REQ) { r.Type = hw.UC },
		hw.RejectBadMTU:       func(r *mad.REQ) { r.MTU = 4096 },
	} {
		req := newREQ(1, 1)
		modify(req)
		s.send(req)
		assert.Equal(t, "reply", receive[*mad.REJ](s), &mad.REJ{Remote: 1, Reason: reason})
	}
}

func TestREQFloodIsBoundedByBacklog(t *testing.T) {
	s := newFakePeer(t)
	for i := range 3 * timeWaitLimit {
		s.send(newREQ(mad.CommID(i+1), hw.QPN(i)))
		if i < backlog/2 { // An accepted request counts against the backlog until it is confirmed.
			assert.OK(t, assert.Must(s.listener.Next(t.Context()))(t).Accept(new(fakeQP), params))
		} else if i >= backlog {
			assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectNoResources)
		}
	}
	assert.Equal(t, "connections", s.manager.Len(), backlog)

	for i := range 3 * timeWaitLimit { // Each sender now aborts its request.
		s.send(&mad.REJ{Local: mad.CommID(i + 1), Subject: mad.SubjectOther, Reason: hw.RejectTimeout})
		s.send(newREQ(mad.CommID(i+1+backlog), hw.QPN(i+backlog)))
	}
	assert.Equal(t, "connections", s.manager.Len(), backlog)
	assert.Equal(t, "requests in time-wait", len(s.manager.timeWait.records), timeWaitLimit)
}

func TestDuplicateREQInTimeWaitIsRejected(t *testing.T) {
	s := newFakePeer(t)
	ids, ended := s.accept(newREQ(1, 1), params)
	s.send(&mad.DREQ{IDs: ids, RemoteQPN: 77})
	assert.Error(t, assert.Receive(t, "the Ended callback", ended), hw.ErrDisconnected, "")
	s.send(newREQ(1, 1))
	assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectStale)
	s.accept(newREQ(2, 1), params) // The QP itself is free again.
}

func TestReusedPeerQPEndsStaleConnection(t *testing.T) {
	s := newFakePeer(t)
	ids, ended := s.accept(newREQ(1, 5), params)
	s.send(newREQ(2, 5))
	assert.Equal(t, "DREQ", receive[*mad.DREQ](s), &mad.DREQ{IDs: swapIDs(ids), RemoteQPN: 5})
	assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectStale)
	assert.Error(t, assert.Receive(t, "the Ended callback", ended), hw.ErrDisconnected, "another connection")

	_, ended = s.accept(newREQ(3, 5), params)
	dialed := s.dial(t.Context(), new(fakeQP))
	s.send(&mad.REP{Local: 4, Remote: receive[*mad.REQ](s).ID, GUID: 2, QPN: 5})
	assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectStale)
	assert.Error(t, assert.Receive(t, "Connect", dialed), hw.ErrBusy, "already connected")
	assert.Error(t, assert.Receive(t, "the Ended callback", ended), hw.ErrDisconnected, "another connection")
}

func TestDREQAndREJWithWrongIDsOrSourceAreIgnored(t *testing.T) {
	s := newFakePeer(t)
	ids, ended := s.accept(newREQ(1, 1), params)
	s.send(&mad.DREQ{IDs: ids, RemoteQPN: 78})
	s.send(&mad.DREQ{Local: ids.Local + 1, Remote: ids.Remote, RemoteQPN: 77})
	s.send(&mad.REJ{Local: ids.Local, Subject: mad.SubjectREQ})
	s.send(&mad.REJ{Local: ids.Local, Subject: mad.SubjectOther})
	s.send(&mad.DREQ{Local: ids.Local, RemoteQPN: 77})
	s.from.DGID[15]++
	s.send(&mad.DREQ{IDs: ids, RemoteQPN: 77})
	s.send(&mad.REJ{IDs: ids, Subject: mad.SubjectOther})
	assert.Equal(t, "Ended callbacks", len(ended), 0)
}

func TestConfirmationRequiresLocalCommID(t *testing.T) {
	s, p := newFakePeer(t), params
	p.Established = func() { t.Error("the connection was confirmed") }
	s.send(newREQ(1, 1))
	assert.OK(t, assert.Must(s.listener.Next(t.Context()))(t).Accept(new(fakeQP), p))
	s.send(&mad.RTU{Local: 1})
	s.send(&mad.DREQ{Local: 1, RemoteQPN: 77})
	assert.Equal(t, "requests in the backlog", s.listener.(*listener).pendingCount, 1)
}

func TestEachEndAdvertisesItsReceivePSN(t *testing.T) {
	s, qp := newFakePeer(t), new(fakeQP)
	dialed := s.dial(t.Context(), qp)
	req := receive[*mad.REQ](s)
	s.send(&mad.REP{Local: 9, Remote: req.ID, PSN: 1234})
	assert.OK(t, assert.Receive(t, "Connect", dialed))
	assert.Equal(t, "PSNs to send and receive", [2]hw.PSN{qp.attr.SendPSN, qp.attr.RecvPSN}, [2]hw.PSN{1234, req.PSN})
}

func TestMulticastSourceIsIgnored(t *testing.T) {
	s := newFakePeer(t)
	s.from.DGID = hw.GID{0: 0xff, 1: 2, 15: 1}
	s.send(newREQ(1, 1))
	s.send(&mad.DREQ{Local: 1, Remote: 2})
	assert.Equal(t, "connections and replies", s.manager.Len()+len(s.sent), 0)
}

func TestInvalidPathInREQIsUnreachable(t *testing.T) {
	s := newFakePeer(t)
	s.send(newREQ(1, 1))
	assert.Error(t, assert.Must(s.listener.Next(t.Context()))(t).Accept(&fakeQP{err: hw.ErrInvalid}, params), hw.ErrUnreachable, "path")
	assert.Equal(t, "reason", receive[*mad.REJ](s).Reason, hw.RejectNoResources)
}

func TestConnectHalvesRejectedMTU(t *testing.T) {
	s, qp := newFakePeer(t), new(fakeQP)
	dialed := s.dial(t.Context(), qp)
	for req := receive[*mad.REQ](s); ; req = receive[*mad.REQ](s) {
		if req.MTU == 512 {
			s.send(&mad.REP{Local: 9, Remote: req.ID})
			break
		}
		s.send(&mad.REJ{Remote: req.ID, Reason: hw.RejectBadMTU})
	}
	assert.OK(t, assert.Receive(t, "Connect", dialed))
	assert.Equal(t, "MTU", qp.attr.MTU, 512)
}

func TestCanceledConnectSendsREJ(t *testing.T) {
	s := newFakePeer(t)
	ctx, cancel := context.WithCancel(t.Context())
	dialed := s.dial(ctx, new(fakeQP))
	id := receive[*mad.REQ](s).ID
	cancel()
	assert.Error(t, assert.Receive(t, "Connect", dialed), context.Canceled, "")
	assert.Equal(t, "REJ", receive[*mad.REJ](s), &mad.REJ{Local: id, Subject: mad.SubjectOther, Reason: hw.RejectTimeout, InfoLength: 8, Info: [72]byte{7: 1}})
	s.send(&mad.REP{Local: 9, Remote: id})
	assert.Equal(t, "the reply to a late REP", receive[*mad.REJ](s).Reason, hw.RejectBadID)
}

// FuzzManager delivers MADs to a manager that has a connection in every non-transient
// state. The last byte of a MAD's remote ID selects the connection.
func FuzzManager(f *testing.F) {
	var all []byte
	for _, message := range []mad.Payload{newREQ(1, 1), new(mad.MRA), new(mad.REP), new(mad.RTU), &mad.DREQ{RemoteQPN: 77}, new(mad.DREP), new(mad.REJ)} {
		for connIndex := range byte(5) {
			m := mad.NewCM(1, message)
			m.Data()[7] = connIndex
			f.Add(m[:])
			all = append(all, m[:]...)
		}
	}
	f.Add(all)
	f.Fuzz(func(t *testing.T, b []byte) {
		s := newFakePeer(t)
		established, ended := s.accept(newREQ(1, 1), params)
		closing, _ := s.accept(newREQ(2, 2), params)
		assert.OK(t, s.manager.conns[closing.Remote].Close())
		s.send(newREQ(3, 3))
		assert.OK(t, assert.Must(s.listener.Next(t.Context()))(t).Accept(new(fakeQP), params))
		unconfirmed := swapIDs(s.manager.requests[requestKey{s.manager.ports[0].portAddress(s.from), 3}].ids)
		s.send(newREQ(4, 4))
		ctx, cancel := context.WithCancel(t.Context())
		dialed := s.dial(ctx, new(fakeQP))
		ids := []mad.IDs{established, closing, unconfirmed, {Local: 4}, {Local: 5, Remote: receive[*mad.REQ](s).ID}}

		for ; len(b) >= mad.Size; b = b[mad.Size:] {
			m := mad.MAD(b)
			if connIndex := int(m.Data()[7]); connIndex < len(ids) {
				bigEndian.PutUint64(m.Data(), uint64(ids[connIndex].Local)<<32|uint64(ids[connIndex].Remote))
			}
			s.deliver(&m, s.from)
		}
		cancel()
		_ = assert.Receive(t, "Connect", dialed)
		if s.manager.Len() > backlog+len(ids) || len(ended) > 1 {
			t.Fatalf("%d connections, and one ended %d times", s.manager.Len(), len(ended))
		}
	})
}
