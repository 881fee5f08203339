//go:build verbs && cgo

package ibv

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"sync"
	"testing"
	"unsafe"

	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/internal/format/mlx4"
	"github.com/dpeng/dpeng/hw/internal/format/mlx5"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/ring"
)

// The formats in this file emulate rdma-core. They describe each ring of the software HCA in
// an mlx5dv or mlx4dv struct, and build the driver's side from only that struct.

// cgo types cannot be named in a test file, so these helpers infer them from the fields.

func setInt[T ~int32 | ~uint32 | ~uint64](field *T, v int) { *field = T(v) }
func setPointer[T any](field **T, b []byte)                { *field = (*T)(pointerTo(b)) }
func pointerTo(b []byte) unsafe.Pointer                    { return unsafe.Pointer(unsafe.SliceData(b)) }
func log2(n int) int                                       { return bits.Len(uint(n)) - 1 }

// A uar is ordinary memory that emulates a page of doorbell registers.
type uar struct {
	tb         testing.TB
	mu         sync.Mutex
	words      [64]uint64
	offset     int // expected offset of the next store
	toggleMask int // XORed into offset after each store
}

func (u *uar) page() []byte { return bytesOf(&u.words) }

// relayStore runs f, which must make exactly one store of size bytes at u.offset, and rings
// the doorbell to with the stored value.
func (u *uar) relayStore(size int, to ring.Doorbell, f func()) {
	var value, blank [8]byte
	u.mu.Lock()
	f()
	store := u.page()[u.offset:][:size]
	copy(value[:], store)
	clear(store)
	if bytes.Equal(value[:], blank[:]) || u.words != [len(u.words)]uint64{} {
		u.tb.Errorf("expected only a store of %d bytes at %#x; it holds %x, and the rest of the page %x", size, u.offset, value, u.words)
	}
	u.offset ^= u.toggleMask
	u.mu.Unlock()
	to.Ring(binary.NativeEndian.Uint64(value[:]))
}

type relayedSends struct {
	format.SendWriter
	uar  *uar
	size int
	to   ring.Doorbell
}

func (s relayedSends) Post(wrs []hw.SendWR, seq uint16) {
	s.uar.relayStore(s.size, s.to, func() { s.SendWriter.Post(wrs, seq) })
}

type relayedCQ struct {
	format.CQReader
	uar *uar
	to  ring.Doorbell
}

func (c relayedCQ) Arm(solicitedOnly bool) {
	c.uar.relayStore(8, c.to, func() { c.CQReader.Arm(solicitedOnly) })
}

func must(tb testing.TB, r format.Ring, err error) format.Ring {
	if err != nil {
		tb.Error(err)
	}
	return r
}

type emulatedMLX5 struct {
	mlx5.Format
	family  MLX5
	tb      testing.TB
	cqeSize int
	cqs     uar
	sends   [2]uar // shared by QPs; only the second has BlueFlame
}

func newEmulatedMLX5(tb testing.TB, cqeSize int) format.Format {
	return &emulatedMLX5{tb: tb, cqeSize: cqeSize, cqs: uar{tb: tb, offset: 0x20}, sends: [2]uar{{tb: tb}, {tb: tb, toggleMask: 256}}}
}

func (f *emulatedMLX5) CQGeometry(depth int) format.Geometry {
	return format.Geometry{Slots: memutil.CeilPow2(depth + 1), Stride: f.cqeSize}
}

func (f *emulatedMLX5) CQReader(r format.Ring) format.CQReader {
	dv := mlx5CQ{buf: pointerTo(r.Buf), cq_uar: pointerTo(f.cqs.page())}
	setPointer(&dv.dbrec, r.Record)
	setInt(&dv.cqe_cnt, r.Slots)
	setInt(&dv.cqe_size, r.Stride)
	setInt(&dv.cqn, int(r.Num))
	return relayedCQ{f.family.CQReader(mlx5CQRing(&dv)), &f.cqs, r.Doorbell}
}

// SendReader reads the second word of the QP's doorbell record, as an adapter does.
func (f *emulatedMLX5) SendReader(r format.Ring, q format.SendQueue) format.SendReader {
	r.Record = r.Record[4:]
	return f.Format.SendReader(r, q)
}

// describeQP fills the fields that the send and receive rings share.
func (f *emulatedMLX5) describeQP(r format.Ring) (dv mlx5QP, u *uar) {
	u = &f.sends[r.Num%2]
	dv.bf.reg = pointerTo(u.page())
	setInt(&dv.bf.size, u.toggleMask)
	setPointer(&dv.dbrec, r.Record)
	return dv, u
}

func (f *emulatedMLX5) SendWriter(r format.Ring, q format.SendQueue) format.SendWriter {
	dv, u := f.describeQP(r)
	dv.sq.buf = pointerTo(r.Buf)
	setInt(&dv.sq.wqe_cnt, r.Slots)
	setInt(&dv.sq.stride, r.Stride)
	rings := f.family.qpRings(&dv, hw.QPN(r.Num))
	send, _ := rings.NewWriters(&f.family, q)
	return relayedSends{send, u, 8, r.Doorbell}
}

func (f *emulatedMLX5) RecvWriter(r format.Ring) format.RecvWriter {
	dv, _ := f.describeQP(r)
	dv.rq.buf = pointerTo(r.Buf)
	setInt(&dv.rq.wqe_cnt, r.Slots)
	setInt(&dv.rq.stride, r.Stride)
	rings := f.family.qpRings(&dv, hw.QPN(r.Num))
	_, recv := rings.NewWriters(&f.family, format.SendQueue{})
	return recv
}

func (f *emulatedMLX5) SRQWriter(r format.Ring) format.SRQWriter {
	dv := mlx5SRQ{buf: pointerTo(r.Buf)}
	setPointer(&dv.dbrec, r.Record)
	setInt(&dv.stride, r.Stride)
	setInt(&dv.tail, r.Slots-1)
	mapped, err := mlx5SRQRing(&dv)
	return f.family.SRQWriter(must(f.tb, mapped, err))
}

func (f *emulatedMLX5) EncodeAV(to *format.Address) (format.AV, error) {
	av, err := f.Format.EncodeAV(to)
	var dv mlx5AH
	setPointer(&dv.av, bytesOf(&av))
	return mlx5Vector(&dv), err
}

type emulatedMLX4 struct {
	mlx4.Format
	family     MLX4
	tb         testing.TB
	cqs, sends uar
}

func newEmulatedMLX4(tb testing.TB, cqeSize int) format.Format {
	return &emulatedMLX4{WideCQEs: cqeSize == 64, tb: tb, cqs: uar{tb: tb, offset: 0x20}, sends: uar{tb: tb, offset: 0x14}}
}

func (f *emulatedMLX4) CQReader(r format.Ring) format.CQReader {
	const maskUAR = 1
	dv := mlx4CQ{cq_uar: pointerTo(f.cqs.page()), comp_mask: maskUAR, arm_sn: 1}
	dv.buf.buf = pointerTo(r.Buf)
	setPointer(&dv.set_ci_db, r.Record)
	setPointer(&dv.arm_db, r.Record[4:])
	setInt(&dv.cqe_cnt, r.Slots)
	setInt(&dv.cqe_size, r.Stride)
	setInt(&dv.cqn, int(r.Num))
	mapped, err := mlx4CQRing(&dv)
	return relayedCQ{f.family.CQReader(must(f.tb, mapped, err)), &f.cqs, r.Doorbell}
}

// describeQP fills the fields that the send and receive rings share.
func (f *emulatedMLX4) describeQP(r format.Ring) (dv mlx4QP) {
	dv.buf.buf = unsafe.Add(pointerTo(r.Buf), -r.Offset)
	setPointer(&dv.rdb, r.Record)
	setPointer(&dv.sdb, f.sends.page()[0x14:])
	binary.BigEndian.PutUint32(bytesOf(&dv.doorbell_qpn), r.Num<<8)
	return dv
}

func (f *emulatedMLX4) SendWriter(r format.Ring, q format.SendQueue) format.SendWriter {
	dv := f.describeQP(r)
	setInt(&dv.sq.offset, r.Offset)
	setInt(&dv.sq.wqe_cnt, r.Slots)
	setInt(&dv.sq.wqe_shift, log2(r.Stride))
	rings := mlx4QPRings(&dv)
	send, _ := rings.NewWriters(f.family, q)
	return relayedSends{send, &f.sends, 4, r.Doorbell}
}

func (f *emulatedMLX4) RecvWriter(r format.Ring) format.RecvWriter {
	dv := f.describeQP(r)
	setInt(&dv.rq.offset, r.Offset)
	setInt(&dv.rq.wqe_cnt, r.Slots)
	setInt(&dv.rq.wqe_shift, log2(r.Stride))
	rings := mlx4QPRings(&dv)
	_, recv := rings.NewWriters(f.family, format.SendQueue{})
	return recv
}

func (f *emulatedMLX4) SRQWriter(r format.Ring) format.SRQWriter {
	var dv mlx4SRQ
	dv.buf.buf = pointerTo(r.Buf)
	setPointer(&dv.db, r.Record)
	setInt(&dv.wqe_shift, log2(r.Stride))
	setInt(&dv.tail, r.Slots-1)
	mapped, err := mlx4SRQRing(&dv)
	return f.family.SRQWriter(must(f.tb, mapped, err))
}
