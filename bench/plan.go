package bench

import (
	"cmp"
	"math/bits"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/hw"
)

const (
	defaultTxDepth   = 512
	defaultTxBytes   = 64 << 20 // on a slow link, more would take longer than a short test
	defaultRxDepth   = 1024
	maxPostListBytes = 512 << 10 // limits a default post list
	maxVerifyBytes   = 256 << 20 // default depths shrink until the buffers fit
	cacheLine        = 64
)

// A plan is Params with the defaults filled in, and AllSizes replaced by the
// largest Size. The server derives the same plan from those Params.
type plan struct {
	Params
	sizes []int
	mtu   hw.MTU // an upper bound; a zero Params.MTU stays zero, so that the peer applies its own port's
}

// newPlan derives the plan for a device from validated params.
func newPlan(params Params, info hw.DeviceInfo, portMTU hw.MTU) (*plan, error) {
	p := &plan{Params: params}
	p.API = cmp.Or(p.API, Actor)
	p.mtu = cmp.Or(p.MTU, portMTU)
	p.QPs = cmp.Or(p.QPs, 1)
	if p.Test.IsLatency() && !p.Test.op().IsReadOrAtomic() && !info.Software {
		p.Inline = cmp.Or(p.Inline, min(hw.QPSize{}.WithDefaults().Inline, info.Limits.MaxInlineData))
	}
	p.Inline = cmp.Or(p.Inline, -1)
	if p.Iterations == 0 && p.Duration == 0 {
		p.Duration = time.Second
		if p.AllSizes {
			p.Duration /= 4
		}
	}
	p.chooseSizes()
	if p.TxDepth == 0 {
		p.chooseDepth(info.Limits)
		p.TxBytes = cmp.Or(p.TxBytes, defaultTxBytes)
	}
	return p, p.checkLimits(info, portMTU)
}

func (p *plan) chooseSizes() {
	largest := 8 << 20
	if p.Type == hw.UD {
		largest = int(p.mtu)
	}
	switch {
	case p.AllSizes:
		for size := 2; size <= largest; size *= 2 {
			p.sizes = append(p.sizes, size)
		}
	case p.Test.op().IsAtomic():
		p.sizes = []int{atomicSize}
	case p.Test.IsLatency():
		p.sizes = []int{cmp.Or(p.Size, 2)}
	default:
		p.sizes = []int{cmp.Or(p.Size, min(64<<10, largest))}
	}
	p.Size, p.AllSizes = p.sizes[len(p.sizes)-1], false
}

// minSize is the smallest message size that a phase may have.
func (p *plan) minSize() int {
	if p.Test.op().IsAtomic() {
		return atomicSize
	}
	return 1
}

func (p *plan) chooseDepth(limits hw.Limits) {
	minDepth := max(1, p.PostList, p.SignalEvery)
	p.TxDepth = max(minDepth, min(defaultTxDepth, limits.QueueDepth/2))
	for p.TxDepth/2 >= minDepth && (p.totalQueueDepth() > min(maxRequests, limits.CQDepth) || p.Verify && p.bufferBytes() > maxVerifyBytes) {
		p.TxDepth /= 2
	}
}

// checkLimits returns an error if the plan exceeds the limits of the device or of a server.
func (p *plan) checkLimits(info hw.DeviceInfo, portMTU hw.MTU) error {
	required := [...]hw.Caps{hw.UC: hw.CapUC, hw.UD: hw.CapUD}[p.Type]
	if p.Test.op().IsAtomic() {
		required |= hw.CapAtomic
	}
	switch {
	case !info.Caps.Has(required):
		return harness.InputErrorf("device %s lacks the capability %q", info.Name, required)
	case p.MTU > portMTU:
		return harness.InputErrorf("MTU %d is above the port's, which is %d: lower it, or leave it out", p.MTU, portMTU)
	case p.Type == hw.UD && p.Size > int(p.mtu):
		return harness.InputErrorf("a UD message of %d bytes does not fit the MTU of %d: give a size, or with all sizes an MTU, of at most %[2]d", p.Size, p.mtu)
	case p.totalQueueDepth() > maxRequests:
		return harness.InputErrorf("%d QPs of this depth hold %d requests, and the limit is %d: lower the tx depth", p.QPs, p.totalQueueDepth(), maxRequests)
	case p.bufferBytes() > maxMemory:
		return harness.InputErrorf("the buffers would take %d MiB, and the limit is %d: lower the size, the tx depth or the number of QPs", p.bufferBytes()>>20, maxMemory>>20)
	}
	return cmp.Or(
		checkRange("size", p.Size, info.Limits.MaxMessageSize),
		checkRange("inline size", max(p.Inline, 0), info.Limits.MaxInlineData),
		checkRange("tx depth", p.TxDepth, info.Limits.QueueDepth),
	)
}

// isUnreliable reports whether the transport may drop messages without an error.
func (p *plan) isUnreliable() bool { return p.Type != hw.RC }

// needsTags reports whether each message carries a tag in its immediate data.
func (p *plan) needsTags() bool {
	return (p.Verify || p.isUnreliable()) && !p.Test.op().IsReadOrAtomic()
}

// pollsLastByte reports whether the target detects a write by polling the buffer's last byte.
func (p *plan) pollsLastByte() bool {
	return p.Test == WriteLat && p.API == Direct && !p.Events && !p.needsTags()
}

// opcode is the operation to post.
func (p *plan) opcode() hw.Opcode {
	switch op := p.Test.op(); {
	case op == hw.OpSend && p.needsTags():
		return hw.OpSendImm
	case op == hw.OpWrite && (p.needsTags() || p.Test == WriteLat && !p.pollsLastByte()):
		return hw.OpWriteImm
	default:
		return op
	}
}

// rxDepth is the number of receives to keep posted on each QP.
func (p *plan) rxDepth() int {
	switch op := p.opcode(); {
	case !op.IsSend() && op != hw.OpWriteImm:
		return 0
	case p.Verify || p.QPs*defaultRxDepth > maxRequests/32: // Deep queues would need too much memory.
		return 2 * p.TxDepth
	default:
		return max(defaultRxDepth, p.TxDepth)
	}
}

func (p *plan) qpSize() hw.QPSize {
	return hw.QPSize{SendDepth: p.TxDepth, RecvDepth: max(p.rxDepth(), 1), SendSGEs: 1, Inline: max(p.Inline, 0)}
}

// totalQueueDepth is the capacity of all send and receive queues of one endpoint.
func (p *plan) totalQueueDepth() int { return p.QPs * (p.TxDepth + max(p.rxDepth(), 1)) }

// headroom is the number of bytes before the message in a receive buffer.
func (p *plan) headroom() int {
	if p.Type == hw.UD {
		return hw.GRHSize
	}
	return 0
}

// layouts returns the layouts of an endpoint's two regions: local for the SGEs of its
// send requests, and target for its receives and the peer's one-sided requests.
func (p *plan) layouts() (local, target layout) {
	stride := (p.Size + p.headroom() + cacheLine - 1) &^ (cacheLine - 1)
	if !p.Verify {
		return layout{stride, 1, 1}, layout{stride, 1, 1}
	}
	slots := 1
	switch p.Test.op() {
	case hw.OpSend:
		slots = p.rxDepth()
	case hw.OpRead:
		slots = p.TxDepth
	case hw.OpWrite:
		// A write modifies memory before it consumes a receive, so the writer can be
		// rxDepth+TxDepth messages ahead of verification. With a power of two, the
		// slot sequence continues when the tag's number wraps around.
		slots = 1 << bits.Len(uint(p.rxDepth()+p.TxDepth-1))
	}
	return layout{stride, p.QPs, p.TxDepth}, layout{stride, p.QPs, slots}
}

func (p *plan) bufferBytes() int {
	local, target := p.layouts()
	return local.size() + target.size()
}

// batchSizes returns the requests per post and the requests per completion for a message
// size. One is a multiple of the other.
func (p *plan) batchSizes(size int) (list, signalEvery int) {
	list = max(1, min(config.DefaultList, p.TxDepth/4, maxPostListBytes/size))
	switch {
	case p.Test.isEchoed():
		return 1, list
	case p.Test.IsLatency():
		return 1, 1
	case p.PostList > 0:
		list = p.PostList
	case p.SignalEvery > 0:
		for list%p.SignalEvery != 0 && p.SignalEvery%list != 0 {
			list--
		}
	}
	return list, cmp.Or(p.SignalEvery, list)
}

// depthAt returns how many requests of a size may be outstanding on a QP. It allows two
// batches regardless of TxBytes, so that the link is not idle between batches.
func (p *plan) depthAt(size int) int {
	if p.TxBytes == 0 {
		return p.TxDepth
	}
	list, signalEvery := p.batchSizes(size)
	return min(p.TxDepth, max(p.TxBytes/size, 2*list, 2*signalEvery))
}

// maxPhaseMessages is the most messages that one phase may send on a QP, or 0 for no
// limit. UC has no flow control, so only a phase boundary keeps a writer from overwriting
// a message that is not yet verified.
func (p *plan) maxPhaseMessages() int64 {
	if p.Test == WriteBW && p.Verify && p.isUnreliable() {
		return int64(p.rxDepth())
	}
	return 0
}
