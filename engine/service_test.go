package engine_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

// A service is a listener, and an engine that can reach it.
type service struct {
	tb             testing.TB
	client, server *engine.Engine
	listener       *engine.Listener
	address        string
}

func newService(tb testing.TB, client, server *engine.Engine) *service {
	tb.Helper()
	listener, address := enginetest.Listen(tb, server)
	return &service{tb, client, server, listener, address}
}

func forEachService(t *testing.T, test func(*testing.T, *service)) {
	t.Helper()
	enginetest.ForEachLink(t, func(t *testing.T, client, server string) {
		hwtest.CheckLeaks(t)
		test(t, newService(t, enginetest.Open(t, engine.Config{Device: client}), enginetest.Open(t, engine.Config{Device: server})))
	})
}

// startDial starts a Dial, and returns the server's request and a function that waits
// for Dial's result.
func (s *service) startDial(cfg engine.ConnConfig) (*engine.Request, func() (*engine.Conn, error)) {
	s.tb.Helper()
	dialed := enginetest.DialAsync(s.tb, s.client, s.address, cfg)
	return assert.Must(s.listener.Next(assert.Context(s.tb)))(s.tb), func() (*engine.Conn, error) {
		outcome := assert.Receive(s.tb, "Dial to return", dialed)
		return outcome.Conn, outcome.Err
	}
}

func (s *service) connect(client, server engine.ConnConfig) (active, passive *engine.Conn) {
	s.tb.Helper()
	request, dialed := s.startDial(client)
	passive = assert.Must(request.Accept(server))(s.tb)
	active = assert.Must(dialed())(s.tb)
	assert.OK(s.tb, errors.Join(active.Confirmed(assert.Context(s.tb)), passive.Confirmed(assert.Context(s.tb))))
	return active, passive
}

// exchangeMessages sends a message in each direction.
func (s *service) exchangeMessages(active, passive *engine.Conn) {
	s.tb.Helper()
	sides := []*enginetest.QPFixture{enginetest.NewConnFixture(s.tb, s.client, active), enginetest.NewConnFixture(s.tb, s.server, passive)}
	inboxes := []*enginetest.Recorder{sides[0].SubscribeRecorder(), sides[1].SubscribeRecorder()}
	for i, from := range sides {
		to, text := sides[1-i], fmt.Sprint("from: ", i, "!")
		copy(from.MR.Bytes(), text)
		to.PostRecvs(1)
		from.PostSends(2)
		inboxes[1-i].ExpectCompletions(hw.Success, 1)
		inboxes[i].ExpectCompletions(hw.Success, 2)
		assert.Equal(s.tb, "message", string(to.MR.Bytes()[64:72]), text)
	}
}

func expectTermination(tb testing.TB, c *engine.Conn, cause error) {
	tb.Helper()
	assert.Receive(tb, "the connection to end", c.Done())
	assert.Error(tb, c.Err(), cause, "")
}

func padWithZeros(text string, size int) []byte {
	return append([]byte(text), make([]byte, size-len(text))...)
}
