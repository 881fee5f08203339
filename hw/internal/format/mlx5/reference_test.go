//go:build verbs

package mlx5_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
)

func TestLayoutsMatchRDMACore(t *testing.T) {
	run := formattest.CompileReference(t, "infiniband/mlx5dv.h")
	// Post at the first block, at the last block, and where the 16-bit counter also wraps.
	for _, counter := range []uint16{0, sendBlocks - 1, math.MaxUint16} {
		ref, sends := run(counter), subject.Sends()
		t.Run(fmt.Sprintf("send at %#x", counter), func(t *testing.T) {
			subject.TestSends(t, ref, sends, counter, func(t *testing.T, name string, r formattest.SendRing) {
				ref.Expect(t, "record/"+name, r.Record)
			})
		})
	}
	ref := run(0)
	t.Run("Ethernet segment", func(t *testing.T) { subject.TestSends(t, ref, subject.ChecksumSends(), 0, nil) })
	subject.TestRings(t, ref, map[string]formattest.CQE{
		"csum-ipv6":    formattest.NewDatagramCQE(0, checksum.Result{IPv6: true, UDP: true, Sum: 0xffff}),
		"csum-l4-only": formattest.NewHardwareCQE(0),
		"grh-high-bit": formattest.NewHardwareCQE(hw.HasGRH),
		"scattered":    {Completion: hw.Completion{Op: hw.OpRecv, Status: hw.GeneralError}, HardwareOnly: true},
	}, 64, 128)
}
