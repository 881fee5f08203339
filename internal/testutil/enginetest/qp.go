package enginetest

import (
	"testing"

	"github.com/dpeng/dpeng/actors/cq"
	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// QPFixture is a test fixture: a QP, its CQ and one page of registered memory.
type QPFixture struct {
	Engine *engine.Engine
	CQ     *cq.CQ
	QP     *qp.QP
	MR     hw.MR

	tb testing.TB
}

// NewQPFixture creates a fixture on e, with a new CQ unless cfg has one.
func NewQPFixture(tb testing.TB, e *engine.Engine, cfg engine.QPConfig) *QPFixture {
	tb.Helper()
	if cfg.SendCQ == nil {
		cfg.SendCQ = assert.Must(e.NewCQ(0))(tb)
	}
	return &QPFixture{
		Engine: e,
		CQ:     cfg.SendCQ,
		QP:     assert.Must(e.NewQP(cfg))(tb),
		MR:     assert.Must(e.Alloc(4096, hw.FullAccess))(tb),
		tb:     tb,
	}
}

// NewConnectedPair opens two engines, and connects a fixture on each.
func NewConnectedPair(tb testing.TB, cfg engine.Config) (a, b *QPFixture) {
	tb.Helper()
	cfg.Device = NewShmDeviceName()
	a = NewQPFixture(tb, Open(tb, cfg), engine.QPConfig{})
	return a, a.ConnectPeer(Open(tb, cfg), engine.QPConfig{})
}

// ConnectPeer creates a fixture on e, and connects it to s.
func (s *QPFixture) ConnectPeer(e *engine.Engine, cfg engine.QPConfig) *QPFixture {
	s.tb.Helper()
	peer := NewQPFixture(s.tb, e, cfg)
	Connect(s.tb, s.QP, peer.QP)
	return peer
}

// Connect connects two QPs. They have no ACK timeout, because its timer would hide a lost
// wake-up.
func Connect(tb testing.TB, a, b *qp.QP) {
	tb.Helper()
	for _, pair := range [][2]*qp.QP{{a, b}, {b, a}} {
		attr := hw.NewQPAttr(pair[0].Endpoint(), pair[1].Endpoint())
		attr.Timeout = 0
		assert.OK(tb, pair[0].ConnectWith(attr))
	}
}

// MakeIDs returns n consecutive IDs, starting at first.
func MakeIDs(first uint64, n int) []uint64 {
	ids := make([]uint64, n)
	for i := range ids {
		ids[i] = first + uint64(i)
	}
	return ids
}

// MakeSendWRs returns one work request per ID, for the first 8 bytes of s.MR.
func (s *QPFixture) MakeSendWRs(op hw.Opcode, remote hw.Remote, ids ...uint64) (wrs []hw.SendWR) {
	for _, id := range ids {
		wrs = append(wrs, hw.SendWR{ID: id, Op: op, SGL: []hw.SGE{s.MR.SGE(0, 8)}, Remote: remote})
	}
	return wrs
}

// MakeRecvWRs returns one receive per ID, into bytes 64 to 127 of s.MR.
func (s *QPFixture) MakeRecvWRs(ids ...uint64) (wrs []hw.RecvWR) {
	for _, id := range ids {
		wrs = append(wrs, hw.RecvWR{ID: id, SGL: []hw.SGE{s.MR.SGE(64, 64)}})
	}
	return wrs
}

// PostSends posts one send per ID.
func (s *QPFixture) PostSends(ids ...uint64) {
	s.tb.Helper()
	assert.Must(s.QP.PostSend(s.MakeSendWRs(hw.OpSend, hw.Remote{}, ids...)))(s.tb)
}

// PostRecvs posts one receive per ID.
func (s *QPFixture) PostRecvs(ids ...uint64) {
	s.tb.Helper()
	assert.Must(s.QP.PostRecv(s.MakeRecvWRs(ids...)))(s.tb)
}

// SubscribeRecorder subscribes a new run-to-completion recorder to s.CQ.
func (s *QPFixture) SubscribeRecorder() *Recorder {
	s.tb.Helper()
	return s.Subscribe(RunToCompletion, nil)
}

// Subscribe subscribes a recorder from [NewRecorder] to s.CQ.
func (s *QPFixture) Subscribe(kind ActorKind, hook func(*hw.Completion)) *Recorder {
	s.tb.Helper()
	in := NewRecorder(s.tb, s.Engine, kind, hook)
	assert.OK(s.tb, s.CQ.Subscribe(in.PID))
	return in
}
