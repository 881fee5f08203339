package qp_test

import (
	"crypto/rand"
	"testing"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMulticastMemberRepliesToSender(t *testing.T) {
	newSide := func() *enginetest.QPFixture {
		return enginetest.NewQPFixture(t, enginetest.Open(t, engine.Config{Device: "udp::0"}), engine.QPConfig{Type: hw.UD})
	}
	send := func(s *enginetest.QPFixture, ah hw.AH, to hw.QPN) {
		assert.Must(s.QP.PostSend([]hw.SendWR{{Flags: hw.Unsignaled, Dest: &hw.Dest{AH: ah, QPN: to, QKey: hw.DefaultQKey}}}))(t)
	}
	sender, member := newSide(), newSide()
	requests, replies := member.SubscribeRecorder(), sender.SubscribeRecorder()
	sender.PostRecvs(1)
	member.PostRecvs(2)
	group := hw.GID{10: 0xff, 0xff, 239}
	assert.Must(rand.Read(group[13:]))(t)
	assert.OK(t, member.QP.Join(group))

	send(sender, assert.Must(sender.Engine.NewAH(1, hw.Path{Global: true, DGID: group}))(t), hw.MulticastQPN)
	request := requests.NextCompletion()
	send(member, assert.Must(member.Engine.NewReplyAH(1, &request, member.MakeRecvWRs(2)[0].SGL[0].Buf))(t), request.SrcQPN)
	replies.ExpectCompletions(hw.Success, 1)

	for _, message := range []any{&qp.Leave{Group: group}, &qp.Join{Group: group}} {
		result := assert.Must(member.Engine.System().Root.RequestFuture(member.QP.PID(), message, assert.Timeout).Result())(t)
		assert.OK(t, result.(*qp.Result).Err)
	}
	assert.OK(t, member.QP.Leave(group))
	assert.Error(t, member.QP.Leave(group), hw.ErrInvalid, "has not joined")
}
