package hwtest

import (
	"fmt"
	"math"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

// An outcome is the effect of a fault on an RC connection.
type outcome struct {
	requester hw.Status
	responder hw.Status    // of the oldest receive; Success if the responder is unaffected
	event     hw.EventKind // at the responder
}

var (
	localProtection = outcome{requester: hw.LocalProtectionError}
	badReceive      = outcome{requester: hw.RemoteOperationError, responder: hw.LocalProtectionError}
	shortReceive    = outcome{requester: hw.RemoteInvalidRequest, responder: hw.LocalLengthError}
	accessViolation = outcome{hw.RemoteAccessError, hw.Flushed, hw.EventQPAccessError}
	invalidRequest  = outcome{hw.RemoteInvalidRequest, hw.Flushed, hw.EventQPRequestError}
)

func (o outcome) isLocal() bool { return o.responder == hw.Success }

// A fault is one cause of failure of an accepted request.
type fault struct {
	name     string
	ops      []hw.Opcode
	expected outcome

	onlyTypes                               []hw.QPType // nil means all
	missingLocalAccess, missingRemoteAccess hw.Access   // removed from the first region of each endpoint
	lastByte                                bool        // only the last byte is invalid, so the others may be transferred
	overridingQuirk                         quirk       // a device with this quirk has a different outcome
	override                                attrOverride
	corrupt                                 func(faultTarget) // runs after any warm-up
}

// A faultTarget is the request to corrupt, with its receive if it is a send. Its buffers are
// in the first region of each endpoint.
type faultTarget struct {
	*conn
	wr   *hw.SendWR
	recv *hw.RecvWR
}

const writeAccess = hw.LocalWrite | hw.RemoteWrite | hw.RemoteAtomic

func faults() []fault {
	read, invalidate := []hw.Opcode{hw.OpRead}, []hw.Opcode{hw.OpSendInvalidate}
	fs := []fault{
		{name: "read-only destination", ops: readAtomicOps, expected: localProtection, missingLocalAccess: writeAccess},
		{name: "read-only receive", ops: sendOps, expected: badReceive, missingRemoteAccess: writeAccess},
		{name: "short receive", ops: sendOps, expected: shortReceive, lastByte: true, corrupt: func(v faultTarget) {
			buf := &v.recv.SGL[0].Buf
			*buf = (*buf)[:len(*buf)-1]
		}},
		{name: "empty receive", ops: sendOps, expected: shortReceive, corrupt: func(v faultTarget) { v.recv.SGL = nil }},
		{name: "longer than the MTU", ops: sendOps, onlyTypes: []hw.QPType{hw.UD}, expected: outcome{requester: hw.LocalLengthError}, overridingQuirk: dropsLongDatagrams, corrupt: func(v faultTarget) {
			v.wr.SGL = v.a.sgl(singleExtent(0, int(v.a.port.MTU)+1))
		}},

		{name: "rkey with a wrong tag", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) { v.wr.Remote.RKey ^= 0x80 }},
		{name: "unknown rkey", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) { v.wr.Remote.RKey ^= 0x7f0000 }},
		{name: "rkey of another region", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) {
			v.wr.Remote.RKey = v.b.mem[1].Remote().RKey
		}},
		{name: "stale rkey", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) { v.b.reregister() }},
		{name: "rkey of another PD", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) {
			v.wr.Remote = v.addForeignRegion(v.b).Remote()
		}},
		{name: "before the region", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) {
			v.wr.Remote = v.b.mem[0].Remote().Add(-v.minAddressStep())
		}},
		{name: "beyond the region", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) {
			r := v.b.mem[0]
			v.wr.Remote = r.Remote().Add(len(r.Bytes()) - len(v.wr.SGL[0].Buf) + v.minAddressStep())
		}},
		{name: "address overflow", ops: remoteOps, expected: accessViolation, corrupt: func(v faultTarget) { v.wr.Remote.Addr = math.MaxUint64 - 7 }},
		{name: "region without remote-write", ops: writeOps, expected: accessViolation, missingRemoteAccess: hw.RemoteWrite},
		{name: "region without remote-read", ops: read, expected: accessViolation, missingRemoteAccess: hw.RemoteRead},
		{name: "region without remote-atomic", ops: atomicOps, expected: accessViolation, missingRemoteAccess: hw.RemoteAtomic},

		{name: "QP without remote-write", ops: writeOps, expected: invalidRequest, override: withoutAccess(hw.RemoteWrite)},
		{name: "QP without remote-read", ops: read, expected: invalidRequest, override: withoutAccess(hw.RemoteRead)},
		{name: "QP without remote-atomic", ops: atomicOps, expected: invalidRequest, override: withoutAccess(hw.RemoteAtomic)},
		{name: "unaligned", ops: atomicOps, expected: invalidRequest, overridingQuirk: rejectsUnalignedAtomic, corrupt: func(v faultTarget) { v.wr.Remote.Addr += 4 }},
		{name: "no responder resources", ops: readAtomicOps, expected: invalidRequest, override: func(_, b *hw.QPAttr) { b.ResponderResources = 0 }},
		{name: "no initiator depth", ops: readAtomicOps, expected: outcome{requester: hw.LocalQPOperationError}, overridingQuirk: hangsWithoutInitiatorDepth, override: func(a, _ *hw.QPAttr) {
			a.InitiatorDepth = 0
		}},

		{name: "unknown key to invalidate", ops: invalidate, expected: invalidRequest, corrupt: func(v faultTarget) { v.wr.Remote.RKey ^= 0x80 }},
		{name: "key without remote-invalidate", ops: invalidate, expected: invalidRequest, corrupt: func(v faultTarget) {
			v.wr.Remote.RKey = v.b.mem[1].Remote().RKey
		}},
		{name: "key of another PD to invalidate", ops: invalidate, expected: invalidRequest, corrupt: func(v faultTarget) {
			v.wr.Remote.RKey = v.b.otherPD().newRegion(revocable, 0).Remote().RKey
		}},
	}
	// The same lkey faults apply to a send queue request and to a receive.
	for _, k := range []struct {
		name     string
		lastByte bool
		corrupt  func(faultTarget, *endpoint, *hw.SGE)
	}{
		{"unknown lkey", false, func(_ faultTarget, _ *endpoint, sge *hw.SGE) { sge.LKey ^= 0x80 }},
		{"stale lkey", false, func(_ faultTarget, e *endpoint, _ *hw.SGE) { e.reregister() }},
		{"lkey of another PD", false, func(v faultTarget, e *endpoint, sge *hw.SGE) { *sge = v.addForeignRegion(e).SGE(0, len(sge.Buf)) }},
		{"lkey one byte short", true, func(v faultTarget, e *endpoint, sge *hw.SGE) {
			part, err := e.pd.Register(sge.Buf[:len(sge.Buf)-1], hw.LocalWrite)
			must(v, err)
			sge.LKey = part.SGE(0, 0).LKey
		}},
	} {
		fs = append(fs,
			fault{name: k.name, ops: []hw.Opcode{hw.OpSend, hw.OpWrite, hw.OpRead, hw.OpFetchAdd}, expected: localProtection, lastByte: k.lastByte, corrupt: func(v faultTarget) {
				k.corrupt(v, v.a, &v.wr.SGL[0])
			}},
			fault{name: k.name + " in the receive", ops: sendOps[:1], expected: badReceive, lastByte: k.lastByte, corrupt: func(v faultTarget) {
				k.corrupt(v, v.b, &v.recv.SGL[0])
			}})
	}
	return fs
}

func withoutAccess(flag hw.Access) attrOverride { return func(_, b *hw.QPAttr) { b.Access &^= flag } }

// minAddressStep returns the alignment of the request's remote address.
func (v faultTarget) minAddressStep() int {
	if v.wr.Op.IsAtomic() {
		return 8
	}
	return 1
}

// reregister deregisters the first region and registers its memory under new keys.
func (e *endpoint) reregister() {
	must(e, e.mem[0].Deregister())
	must(e, errorOf(e.pd.Register(e.mem[0].Bytes(), hw.FullAccess)))
}

// addForeignRegion adds to e a region of another PD, which has its own connection.
func (v faultTarget) addForeignRegion(e *endpoint) *region {
	peer := v.a
	if e == v.a {
		peer = v.b
	}
	c := exchangeAddresses(peer.newEndpoint(hw.QPConfig{}), e.otherPD().newEndpoint(hw.QPConfig{})).start().allocateRegions(defaultLayout, 0)
	e.mem = append(e.mem, c.b.mem[0])
	return c.b.mem[0]
}

func testFaults(s suite) {
	for _, ft := range faults() {
		eachOp(ft.ops, func(name string, typ hw.QPType, op hw.Opcode) {
			if ft.onlyTypes != nil && !slices.Contains(ft.onlyTypes, typ) {
				return
			}
			for _, size := range []string{"short", "long"} {
				if size == "long" && op.IsAtomic() {
					continue
				}
				s.testColdAndWarm(fmt.Sprintf("%s/%s/%s", ft.name, name, size), func(f *fixture) {
					ft.test(f.connect(typ, ft.override), op, size == "long")
				})
			}
		})
	}
}
