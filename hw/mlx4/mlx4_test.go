package mlx4_test

import (
	"crypto/rand"
	"fmt"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/mlx4"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// The test imports only public packages of dpeng, as an application does.
func TestSoftDeviceCompletesWritesWithBothCQESizes(t *testing.T) {
	for cqeSize, format := range map[int]mlx4.Format{32: {}, 64: {WideCQEs: true}} {
		t.Run(fmt.Sprintf("%d-byte CQEs", cqeSize), func(t *testing.T) {
			const cqDepth = 4
			assert.Equal(t, "CQ stride", format.CQGeometry(cqDepth).Stride, cqeSize)
			device := assert.Must(soft.Open(soft.Config{Name: "shm:test-" + rand.Text()[:12], Format: format}))(t)
			t.Cleanup(func() { assert.OK(t, device.Close()) })
			assert.Equal(t, "format name", device.Info().Format, "mlx4")

			pd, cq := assert.Must(device.NewPD())(t), assert.Must(device.NewCQ(cqDepth))(t)
			mr := assert.Must(pd.Alloc(2, hw.LocalWrite|hw.RemoteWrite))(t)
			qp := assert.Must(pd.NewQP(hw.QPConfig{SendCQ: cq}))(t)
			self := assert.Must(hw.NewEndpoint(device, qp, 1, 0))(t)
			assert.OK(t, hw.Connect(qp, hw.NewQPAttr(self, self)))

			for id := range uint64(4 * cqDepth) { // The CQ wraps around.
				mr.Bytes()[0] = byte(id + 1)
				assert.Must(qp.PostSend([]hw.SendWR{{ID: id, Op: hw.OpWrite, SGL: []hw.SGE{mr.SGE(0, 1)}, Remote: mr.Remote().Add(1)}}))(t)
				var completions [1]hw.Completion
				assert.WaitUntil(t, "a completion", func() bool { return assert.Must(cq.Poll(completions[:]))(t) == 1 })
				assert.OK(t, completions[0].Err())
				assert.Equal(t, "work request ID", completions[0].ID, id)
				assert.Equal(t, "written byte", mr.Bytes()[1], byte(id+1))
			}
		})
	}
}
