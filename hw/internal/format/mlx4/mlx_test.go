package mlx4_test

import (
	"testing"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/testutil/formattest"
	"github.com/dpeng/dpeng/hw/wire"
	"github.com/dpeng/dpeng/internal/ibproto"
	"github.com/dpeng/dpeng/internal/testutil/assert"
)

// newMADSend returns a send of 8 bytes with P_Key index 1.
func newMADSend(to format.Address) hw.SendWR {
	wr := hw.SendWR{SGL: formattest.SGL(0, 8), Dest: subject.NewDest(to)}
	wr.Dest.PKeyIndex = 1
	return wr
}

func newLoopbackAddress() format.Address {
	to := formattest.NewTaggedAddress(vlan)
	to.DMAC = formattest.OwnMAC
	return to
}

func TestMLXWQEsMatchLinux(t *testing.T) {
	ref := formattest.LoadVectors(t)
	global := newMADSend(formattest.NewGlobalAddress())
	global.Op, global.Imm, global.Flags, global.SGL = hw.OpSendImm, formattest.Imm, hw.Solicited|hw.Unsignaled, formattest.SGL(0, 5)
	for name, tc := range map[string]struct {
		typ     hw.QPType
		framing wire.Framing
		wr      hw.SendWR
		pkey    uint16
	}{
		"qp0":          {hw.SMI, wire.InfiniBand, newMADSend(format.Address{Port: 1, DLID: ibproto.PermissiveLID}), 0x8002},
		"qp1":          {hw.GSI, wire.InfiniBand, newMADSend(formattest.NewLocalAddress()), 0x8001},
		"qp1-global":   {hw.GSI, wire.InfiniBand, global, 0x8001},
		"qp1-untagged": {hw.GSI, wire.RoCEv1, newMADSend(formattest.NewUntaggedAddress()), 0x8001},
		"qp1-own-mac":  {hw.GSI, wire.RoCEv1, newMADSend(newLoopbackAddress()), 0x8001},
	} {
		t.Run(name, func(t *testing.T) {
			r := subject.NewSendRing(formattest.NewSendQueue(tc.typ, tc.framing))
			r.Post(tc.wr)
			ref.Expect(t, name, r.Buf)
			w := r.ReadOne(t, 0)
			formattest.ExpectWQE(t, w, tc.wr)
			assert.Equal(t, "P_Key", w.Dest.PKey, tc.pkey)
		})
	}
}

func TestMLXIncrementsPSNAndUsesQPQKey(t *testing.T) {
	r, wr := subject.NewSendRing(formattest.NewSendQueue(hw.GSI, wire.InfiniBand)), newMADSend(formattest.NewLocalAddress())
	wr.Dest.QKey = 1 << 31
	for i, psn := range []hw.PSN{0xfffffe, 0xffffff, 0} {
		r.Post(wr)
		d := r.ReadOne(t, format.Tag(i)).Dest
		assert.Equal(t, "PSN and Q_Key", []any{d.PSN, d.QKey}, []any{psn, uint32(hw.GSIQKey)})
	}
}

func TestLargestMLXHeadersFitSlot(t *testing.T) {
	q, to := formattest.NewSendQueue(hw.GSI, wire.RoCEv2), formattest.NewTaggedAddress(vlan)
	to.DLID = 4791
	for inline := 1; inline <= 512; inline++ {
		wr, sized := newMADSend(to), subject
		wr.Op, wr.Flags, wr.SGL = hw.OpSendImm, hw.Inline, formattest.SGL(0, inline)
		sized.Geometry = assert.Must(subject.SendGeometry(q, hw.QPSize{SendDepth: 1, SendSGEs: 1, Inline: inline}))(t)
		r := sized.NewSendRing(q)
		r.Post(wr)
		formattest.ExpectWQE(t, r.ReadOne(t, 0), wr)
	}
}

func TestInvalidPKeyOrGIDIndexYieldsMalformedWQE(t *testing.T) {
	for name, corrupt := range map[string]func(*format.Address, *uint16){
		"free P_Key slot":        func(_ *format.Address, pkeyIndex *uint16) { *pkeyIndex = 3 },
		"P_Key beyond the table": func(_ *format.Address, pkeyIndex *uint16) { *pkeyIndex = 4 },
		"free GID slot":          func(to *format.Address, _ *uint16) { to.GIDIndex = 1 },
		"GID beyond the table":   func(to *format.Address, _ *uint16) { to.GIDIndex = 4 },
	} {
		for framing, to := range map[wire.Framing]format.Address{wire.InfiniBand: formattest.NewGlobalAddress(), wire.RoCEv1: formattest.NewUntaggedAddress()} {
			var pkeyIndex uint16
			corrupt(&to, &pkeyIndex)
			r, wr := subject.NewSendRing(formattest.NewSendQueue(hw.GSI, framing)), newMADSend(to)
			wr.Dest.PKeyIndex = pkeyIndex
			r.Post(wr)
			assert.Equal(t, name, r.ReadOne(t, 0).DataLayout, format.Malformed)
		}
	}
}

func TestMLXSegmentOverwritesStaleBytesOnEthernet(t *testing.T) {
	ref := formattest.LoadVectors(t)
	for name, to := range map[string]format.Address{"qp1-untagged": formattest.NewUntaggedAddress(), "qp1-own-mac": newLoopbackAddress()} {
		r := subject.NewSendRing(formattest.NewSendQueue(hw.GSI, wire.RoCEv1))
		for i := 1; i < format.UnitSize; i++ {
			r.Buf[i] = 0xff // stale bytes from an earlier pass
		}
		r.Post(newMADSend(to))
		ref.Expect(t, name, r.Buf)
	}
}

func TestMLXSegmentMustMatchHeaders(t *testing.T) {
	for name, offset := range map[string]int{"priority": 4, "start of the MAC": 9, "loopback": 11, "end of the MAC": 15, "length": 115, "ICRC": 131} {
		r := subject.NewSendRing(formattest.NewSendQueue(hw.GSI, wire.RoCEv1))
		r.Post(newMADSend(newLoopbackAddress()))
		r.Buf[offset] ^= 0x21
		assert.Equal(t, name, r.ReadOne(t, 0).DataLayout, format.Malformed)
	}
}
