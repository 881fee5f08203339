package soak

import (
	"fmt"
	"math/rand/v2"

	"github.com/dpeng/dpeng/actors/qp"
	"github.com/dpeng/dpeng/hw"
)

const (
	slotSize          = 4096 + 1024 // the largest UC message, which exceeds any MTU
	recvSlots         = 16
	writeSlots        = 8 // each is written only once, so that a late duplicate is harmless
	datagramsPerRound = 2
	maxDatagrams      = datagramsPerRound * (maxRounds + 1)
)

// An auxQP is a connection's UC or UD QP. Its datagrams may be dropped, duplicated or
// reordered, so each carries a sequence number in its immediate data, which determines
// its content. The initiator sends datagramsPerRound in every round.
type auxQP struct {
	*connection
	key uint64
	typ hw.QPType

	qp      *qp.QP // nil if either device does not support typ
	buffers hw.MR
	dest    hw.Dest
	maxSize int

	sent          uint64
	received      uint64                      // distinct datagrams
	sequenceLimit uint64                      // the highest received sequence number plus 1
	seen          [maxDatagrams/64 + 1]uint64 // a bitmap of received sequence numbers
}

const slotStride = hw.GRHSize + slotSize

func (a *auxQP) open(local *address) (err error) {
	if !a.round.caps.Has(map[hw.QPType]hw.Caps{hw.UC: hw.CapUC, hw.UD: hw.CapUD}[a.typ]) {
		return nil
	}
	if a.buffers, err = a.alloc((recvSlots+writeSlots)*slotStride, hw.LocalWrite|hw.RemoteWrite); err != nil {
		return err
	}
	if a.qp, err = a.newQP(a.typ, auxSend, auxRecv); err != nil {
		return err
	}
	local.Aux, local.AuxBuffers = a.qp.Endpoint(), a.buffers.Remote()
	return nil
}

func (a *auxQP) connect() error {
	if a.qp == nil {
		return nil
	}
	attr := a.qpAttr(a.qp, a.remote.Aux)
	if a.typ == hw.UC {
		a.maxSize, attr.Access = slotSize, hw.RemoteWrite
		return a.qp.ConnectWith(attr)
	}
	ah, err := a.node.engine.NewAH(attr.Port, attr.Path)
	a.maxSize, a.dest = int(attr.MTU), hw.Dest{AH: ah, QPN: attr.DestQPN, QKey: attr.QKey}
	_, err = addCloser(a.connection, ah, err)
	return err
}

// The caller of the remaining methods holds connection.mu.

func (a *auxQP) start() {
	switch {
	case a.qp == nil:
	case a.role == initiator:
		copy(a.buffers.Bytes(), a.node.patterns[initiator])
	default:
		for range recvSlots {
			a.postRecv()
		}
	}
}

// generateMessage derives a datagram's opcode, size and pattern offset from its sequence number.
func (a *auxQP) generateMessage(number uint32) operation {
	random := rand.NewPCG(a.key, uint64(number)).Uint64()
	m := operation{opcode: hw.OpSendImm, offset: int(random >> 48), size: int(uint32(random)) % (a.maxSize + 1) >> (random >> 32 % 4 * 2)}
	if a.typ == hw.UC && number < writeSlots {
		m.opcode = hw.OpWriteImm
	}
	return m
}

// sendDatagrams posts one round's datagrams, and returns their count.
func (a *auxQP) sendDatagrams() int {
	if a.qp == nil {
		return 0
	}
	for range datagramsPerRound {
		number := uint32(a.trackers[auxSend].posted)
		m := a.generateMessage(number)
		wr := hw.SendWR{
			ID: a.trackers[auxSend].addRequest(request{op: m.opcode, size: m.size}), Op: m.opcode, Imm: number,
			SGL: a.buildSGL(&m, a.buffers, 1), Remote: a.remote.AuxBuffers.Add((recvSlots + int(number)) * slotStride),
		}
		if a.typ == hw.UD {
			wr.Dest = &a.dest
		}
		a.sends = append(a.sends, wr)
	}
	a.postSends(a.qp, auxSend)
	return datagramsPerRound
}

func (a *auxQP) postRecv() {
	id := a.trackers[auxRecv].addRequest(request{op: hw.OpRecv, size: slotStride})
	a.sges = append(a.sges, a.buffers.SGE(int(id%recvSlots)*slotStride, slotStride))
	a.recvs = append(a.recvs, hw.RecvWR{ID: id, SGL: a.sges})
	a.postRecvs(a.qp, auxRecv)
}

func (a *auxQP) handleRecv(wc *hw.Completion) {
	if a.stopping {
		return // The buffers may already be freed.
	}
	m, slot, headroom := a.generateMessage(wc.Imm), int(wc.ID%recvSlots), 0
	if m.opcode == hw.OpWriteImm {
		slot = recvSlots + int(wc.Imm)
	} else if a.typ == hw.UD {
		headroom = hw.GRHSize
	}
	actual := a.buffers.Bytes()[slot*slotStride+headroom:][:m.size]
	f := compareBytes(actual, a.node.patterns[initiator][m.offset:][:m.size])
	if !wc.Flags.Has(hw.HasImm) || wc.Imm >= maxDatagrams || int(wc.Len) != headroom+m.size {
		f = &Failure{Kind: Mismatch, Detail: fmt.Sprintf("no such message was sent: %+v", *wc)}
	}
	if f != nil {
		f.QP, f.Op, f.Size = uint32(wc.QPN), fmt.Sprint(a.typ, " ", m.opcode), m.size
		a.fail(f)
		return
	}
	if word, bit := &a.seen[wc.Imm/64], uint64(1)<<(wc.Imm%64); *word&bit == 0 {
		*word |= bit
		a.received++
		a.sequenceLimit = max(a.sequenceLimit, uint64(wc.Imm)+1)
	}
	if m.opcode != hw.OpWriteImm {
		clear(actual)
	}
	a.postRecv()
}
