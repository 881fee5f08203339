package config_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func TestSenderAppliesListSignalAndInlineSettings(t *testing.T) {
	s := assert.Must(config.Read(strings.NewReader("batch = 2\npost_list = 4\nsignal_every = 3\ninline = 200")))(t)
	s.Engine.Device = enginetest.NewShmDeviceName()
	a := enginetest.NewQPFixture(t, enginetest.Open(t, s.Engine), engine.QPConfig{QPSize: s.Send.QPSize(hw.QPSize{})})
	b := a.ConnectPeer(enginetest.Open(t, s.Engine), engine.QPConfig{})
	completions := a.SubscribeRecorder()

	wrs := a.MakeSendWRs(hw.OpWrite, b.MR.Remote(), enginetest.MakeIDs(1, 10)...)
	wrs[0].SGL, wrs[1].SGL = []hw.SGE{a.MR.SGE(0, 200)}, []hw.SGE{a.MR.SGE(0, 201)}
	wrs[2].Op = hw.OpRead
	assert.Equal(t, "posted", assert.Must(s.Send.NewSender(a.QP).PostSend(wrs))(t), 10)
	completions.ExpectCompletions(hw.Success, 3, 4, 7, 8, 10)
	assert.Equal(t, "flags", []hw.SendFlags{wrs[0].Flags, wrs[1].Flags, wrs[2].Flags}, []hw.SendFlags{hw.Unsignaled | hw.Inline, hw.Unsignaled, 0})
}

// A fakeSendQueue frees its slots only up to a signaled request.
type fakeSendQueue struct {
	depth   int
	pending []bool // whether each is signaled
}

func (q *fakeSendQueue) PostSend(wrs []hw.SendWR) (int, error) {
	for i, wr := range wrs {
		if len(q.pending) == q.depth {
			return i, hw.ErrQueueFull
		}
		q.pending = append(q.pending, wr.Flags&hw.Unsignaled == 0)
	}
	return len(wrs), nil
}

func TestFullQueueAlwaysHasSignaledRequest(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		send := config.Send{List: rapid.IntRange(0, 200).Draw(t, "list"), SignalEvery: rapid.IntRange(0, 300).Draw(t, "signal")}
		q := &fakeSendQueue{depth: send.QPSize(hw.QPSize{SendDepth: rapid.IntRange(0, 200).Draw(t, "depth")}).SendDepth}
		sender := send.NewSender(q)
		for _, count := range rapid.SliceOf(rapid.IntRange(1, 300)).Draw(t, "posts") {
			for wrs := make([]hw.SendWR, count); len(wrs) > 0; {
				n, err := sender.PostSend(wrs)
				if wrs = wrs[n:]; errors.Is(err, hw.ErrQueueFull) {
					oldest := slices.Index(q.pending, true)
					if oldest < 0 {
						t.Fatal("the queue is full, and no completion will come")
					}
					q.pending = q.pending[oldest+1:]
				}
			}
			if !q.pending[len(q.pending)-1] {
				t.Fatal("the last request is unsignaled")
			}
		}
	})
}

func ExampleRead() {
	settings, err := config.Read(strings.NewReader("spin = \"50us\"\nsignal_every = 16"))
	fmt.Println(settings.Engine.Spin, settings.Send.SignalEvery, err)
	_, err = config.Read(strings.NewReader("\nspin = 50"))
	fmt.Println(err)
	// Output:
	// 50µs 16 <nil>
	// line 2: spin: value is 50, expected a duration with its unit, in quotes, such as "200us", or 0
}
