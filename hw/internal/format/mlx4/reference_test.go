//go:build verbs

package mlx4_test

import (
	"fmt"
	"maps"
	"math"
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/checksum"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
)

func TestLayoutsMatchRDMACore(t *testing.T) {
	run, sgl := formattest.CompileReference(t, "infiniband/mlx4dv.h"), formattest.SGL
	sends := map[string]hw.SendWR{
		"inline-44":          {Flags: hw.Inline, SGL: sgl(0, 44)},
		"inline-45":          {Flags: hw.Inline, SGL: sgl(0, 44, 44, 1)},
		"inline-104":         {Flags: hw.Inline, SGL: sgl(0, 50, 0, 0, 50, 54)},
		"datagram-inline-61": {Flags: hw.Inline, SGL: sgl(0, 61), Dest: subject.NewDest(formattest.NewLocalAddress())},
		"untagged":           {SGL: sgl(0, 8), Dest: subject.NewDest(formattest.NewUntaggedAddress())},
		"tagged":             {SGL: sgl(0, 8), Dest: subject.NewDest(formattest.NewTaggedAddress(vlan))},
	}
	maps.Copy(sends, subject.Sends())
	maps.Copy(sends, subject.ChecksumSends())
	// Post in three passes, at both ends of the ring, and where the 16-bit counter wraps.
	for _, counter := range []uint16{0, slots - 1, slots, 2 * slots, math.MaxUint16} {
		ref := run(counter)
		t.Run(fmt.Sprintf("send at %#x", counter), func(t *testing.T) { subject.TestSends(t, ref, sends, counter, nil) })
	}

	tagged := formattest.NewDatagramCQE(0, checksum.Result{})
	tagged.VLAN = formattest.NewTaggedAddress(vlan).VLAN
	subject.TestRings(t, run(0), map[string]formattest.CQE{
		"datagram-vlan":       tagged,
		"csum-options":        formattest.NewDatagramCQE(formattest.AllCsumsOK, checksum.Result{IPv4: true, IPGood: true, Options: true, UDP: true, Sum: 0xffff}),
		"csum-fragment":       formattest.NewDatagramCQE(hw.IPCsumOK, checksum.Result{IPv4: true, IPGood: true, Fragment: true}),
		"csum-ipv6":           formattest.NewDatagramCQE(formattest.AllCsumsOK, checksum.Result{IPv6: true, UDP: true, Sum: 0xffff}),
		"csum-by-bit":         formattest.NewHardwareCQE(formattest.AllCsumsOK),
		"csum-by-sum":         formattest.NewHardwareCQE(formattest.AllCsumsOK),
		"csum-other-protocol": formattest.NewHardwareCQE(hw.IPCsumOK),
		"csum-l4-only":        formattest.NewHardwareCQE(0),
		"path-bits":           formattest.NewHardwareCQE(0),
		"resized":             {Completion: hw.Completion{Op: hw.OpRecv, Status: hw.GeneralError}, HardwareOnly: true},
	}, 32, 64)
}
