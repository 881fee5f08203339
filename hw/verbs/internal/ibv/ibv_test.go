//go:build verbs && cgo

package ibv

import (
	"crypto/rand"
	"os"
	"testing"

	"go.uber.org/goleak"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/hw/soft"
	"github.com/dpeng/dpeng/hw/verbs/internal/selftest"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// TestDirectConformance gives each of the two devices one of the family's two CQE sizes.
func TestDirectConformance(t *testing.T) {
	sample := uint32(6)
	if os.Getenv("DPENG_MATRIX") == "full" {
		sample = 1
	}
	for name, family := range map[string]struct {
		newFormat func(testing.TB, int) format.Format
		cqeSize   int
	}{"mlx5": {newEmulatedMLX5, 64}, "mlx4": {newEmulatedMLX4, 32}} {
		open := func(tb testing.TB) (a, b hw.Device) {
			fabric := "shm:test-" + rand.Text()[:12]
			return assert.Must(soft.Open(soft.Config{Name: fabric, Format: family.newFormat(tb, family.cqeSize)}))(tb),
				assert.Must(soft.Open(soft.Config{Name: fabric, Format: family.newFormat(tb, 2*family.cqeSize)}))(tb)
		}
		t.Run(name, func(t *testing.T) {
			hwtest.Run(t, hwtest.Target{Name: "shm", Open: open, Sample: sample})
			a, b := open(t)
			for _, device := range []hw.Device{a, b} {
				assert.OK(t, selftest.Run(device, assert.Timeout))
				assert.OK(t, device.Close())
			}
		})
	}
}

func TestCheckGeometry(t *testing.T) {
	size := hw.QPSize{SendDepth: 100, RecvDepth: 100, SendSGEs: 4, RecvSGEs: 2}
	for _, c := range []struct {
		name       string
		format     format.Format
		send, recv format.Geometry
		expected   error
	}{
		{"exact size", mlx5.Format{}, format.Geometry{Slots: 256, Stride: 64}, format.Geometry{Slots: 128, Stride: 32}, nil},
		{"larger, with an SRQ", mlx5.Format{}, format.Geometry{Slots: 512, Stride: 64}, format.Geometry{}, nil},
		{"too few WQEBBs", mlx5.Format{}, format.Geometry{Slots: 128, Stride: 64}, format.Geometry{}, errLayout},
		{"exceeds the 16-bit counters", mlx5.Format{}, format.Geometry{Slots: 1 << 16, Stride: 64}, format.Geometry{}, hw.ErrLimit},
		{"receive stride too small", mlx5.Format{}, format.Geometry{Slots: 256, Stride: 64}, format.Geometry{Slots: 128, Stride: 16}, errLayout},
		{"larger stride", mlx4.Format{}, format.Geometry{Slots: 128, Stride: 256}, format.Geometry{}, nil},
		{"larger stride, but fewer slots than requests", mlx4.Format{}, format.Geometry{Slots: 64, Stride: 256}, format.Geometry{}, errLayout},
		{"send stride too small", mlx4.Format{}, format.Geometry{Slots: 256, Stride: 64}, format.Geometry{}, errLayout},
	} {
		t.Run(c.name, func(t *testing.T) {
			rings := QPRings{format.Ring{Geometry: c.send}, format.Ring{Geometry: c.recv}}
			if err := rings.CheckGeometry(c.format, format.SendQueue{Type: hw.RC}, size); c.expected == nil {
				assert.OK(t, err)
			} else {
				assert.Error(t, err, c.expected, "slots")
			}
		})
	}
}

func TestWQESignaturesAreRejected(t *testing.T) {
	t.Setenv("MLX5_QP_SIGNATURE", "")
	assert.Error(t, assert.Err(NewMLX5()), hw.ErrInvalid, "unset MLX5_QP_SIGNATURE")
}

// Soft-RoCE never sets IBV_WC_IP_CSUM_OK, so test/lab does not cover this conversion.
func TestCompletionFlagConversion(t *testing.T) {
	const grh, csumOK = 1 << 0, 1 << 2 // of enum ibv_wc_flags
	r := NewCQReader(CQ{}, 1, nil)
	defer r.Close()
	wc := &r.wcs[0]
	wc.wr_id = recvID
	for flags, expected := range map[int]hw.CompletionFlags{0: 0, grh: hw.HasGRH, csumOK: hw.IPCsumOK | hw.L4CsumOK} {
		setInt(&wc.wc_flags, flags)
		assert.Equal(t, "flags", convertCompletion(wc).Flags, expected)
	}
}

// The limits are a ConnectX-3's, which supports fewer SGEs for reads than for other opcodes.
func TestSGELimitIncludesReadLimit(t *testing.T) {
	assert.Equal(t, "SGEs", convertDeviceAttr(&deviceAttr{max_sge: 32, max_sge_rd: 30, max_srq: 1, max_srq_sge: 31}).Limits.SGEs, 30)
	assert.Equal(t, "with no limit given for reads", convertDeviceAttr(&deviceAttr{max_sge: 32}).Limits.SGEs, 32)
}

func TestCopyGIDsSkipsUnusedEntries(t *testing.T) {
	free, own, alias := hw.GID{0xfe, 0x80}, hw.GID{0xfe, 0x80, 15: 1}, hw.GID{0xfe, 0x80, 15: 2}
	entries := []gidEntry{
		{port_num: 1, gid: own}, {port_num: 1, gid_index: 1, gid: free}, {port_num: 1, gid_index: 2, gid: alias},
		{port_num: 1, gid_index: 3, gid: free}, {port_num: 1, gid_index: 256, gid: alias}, {port_num: 2, gid: alias},
	}
	p := hw.PortInfo{LinkLayer: hw.InfiniBand}
	copyGIDs(&p, 1, entries)
	assert.Equal(t, "GIDs", p.GIDs, []hw.GID{own, {}, alias})
}
