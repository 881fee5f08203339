package bench

import (
	"cmp"
	"math"
	"time"

	"github.com/dpeng/dpeng/bench/internal/harness"
	"github.com/dpeng/dpeng/engine/config"
	"github.com/dpeng/dpeng/hw"
)

// Params describe a run. The server uses the client's. Only Test is required: a
// zero field takes its default.
type Params struct {
	Test Test
	API  API       // default Actor
	Type hw.QPType // default RC

	// Size is the message size in bytes. The default is 2 for latency and 65536, or
	// on UD the MTU, for bandwidth. An atomic always has 8.
	Size int
	// AllSizes runs each power of two from 2 bytes to 8 MiB, or on UD the MTU.
	AllSizes bool

	// Either Iterations (per QP) or Duration limits the measurement of each size.
	// The default is one second, or a quarter with AllSizes.
	Iterations int64
	Duration   time.Duration

	// Rate, if set, makes the load an open loop with this many requests per second,
	// over all QPs of each sender. Latency is measured from each request's due time,
	// and the last request of every post is signaled.
	Rate int64

	MTU hw.MTU // default the smaller of the two ports'
	// Inline is the largest message to post inline. The default is hw.QPSize's
	// in latency tests on hardware, and otherwise none.
	// A negative value means none.
	Inline  int
	TxDepth int // requests in flight on each QP; default 512
	// TxBytes lowers TxDepth for sizes at which more bytes than this would be in
	// flight. The default is 64 MiB, or no limit if TxDepth is given.
	TxBytes int

	// For bandwidth tests only.
	QPs           int  // default 1
	PostList      int  // requests in one post; default 64, or fewer if large
	SignalEvery   int  // requests per completion; default PostList
	Bidirectional bool // the server sends too

	// For the actor API only, as in engine.Config.
	Pollers int
	Spin    time.Duration
	Batch   int

	// CM connects the QPs through the connection manager. It is for RC and the actor API.
	CM bool
	// Events makes both processes wait for completion events, instead of polling.
	Events bool
	// Verify gives each outstanding message its own buffer and checks every byte.
	Verify bool
}

// WithSettings returns p with its zero fields set from file, for the settings that apply to
// p.Test. PostList and SignalEvery are copied only if both are zero.
func (p Params) WithSettings(file config.Settings) Params {
	e, send := file.Engine, file.Send
	p.Pollers, p.Spin, p.Batch = cmp.Or(p.Pollers, e.Pollers), cmp.Or(p.Spin, e.Spin), cmp.Or(p.Batch, e.Batch)
	if !p.Test.op().IsReadOrAtomic() {
		p.Inline = cmp.Or(p.Inline, send.Inline)
	}
	if !p.Test.IsLatency() && p.PostList == 0 && p.SignalEvery == 0 {
		depth := cmp.Or(p.TxDepth, maxDepth)
		p.PostList = min(send.List, depth)
		p.SignalEvery = min(send.SignalEvery, cmp.Or(p.PostList, config.DefaultList), depth)
		for p.SignalEvery > 0 && p.PostList%p.SignalEvery != 0 {
			p.SignalEvery--
		}
	}
	return p
}

// The limits on what a client may request from a server, regardless of the device.
const (
	maxQPs      = 1 << 14
	maxDepth    = 1 << 15
	maxRequests = 1 << 20 // in the queues of all QPs
	maxSize     = 1 << 30
	maxRate     = 10e9
	maxMemory   = 4 << 30
)

const atomicSize = 8

// validate checks the constraints that do not depend on the device.
func (p Params) validate() error {
	op := p.Test.op()
	switch {
	case !p.Test.isValid():
		return harness.InputErrorf("unknown test %q: expected one of %v", p.Test, Tests())
	case p.API != "" && p.API != Actor && p.API != Direct:
		return harness.InputErrorf("unknown API %q: expected %s or %s", p.API, Actor, Direct)
	case p.Type > hw.UD:
		return harness.InputErrorf("unknown connection type %d: expected RC, UC or UD", p.Type)
	case !p.Type.Supports(op):
		return harness.InputErrorf("%s cannot run on %v, which has no %v operation", p.Test, p.Type, op)
	case p.CM && (p.Type != hw.RC || p.API == Direct):
		return harness.InputErrorf("the connection manager is for RC and the actor API, not %v and the %s API", p.Type, cmp.Or(p.API, Actor))
	case p.MTU != 0 && !p.MTU.Valid():
		return harness.InputErrorf("MTU %d: expected 256, 512, 1024, 2048 or 4096", p.MTU)
	case p.Iterations < 0 || p.Duration < 0:
		return harness.InputErrorf("the iteration count is %d and the duration is %v: expected no negative value", p.Iterations, p.Duration)
	case p.Iterations > 0 && p.Duration > 0:
		return harness.InputErrorf("give a number of iterations or a duration, not both")
	case p.Rate < 0 || p.Rate > maxRate:
		return harness.InputErrorf("the rate is %d: expected 1 to %d per second", p.Rate, int64(maxRate))
	case p.Rate > 0 && p.Test == WriteBW && p.Verify && p.Type == hw.UC:
		return harness.InputErrorf("UC writes are verified in bursts, so they do not support a fixed rate")
	case p.AllSizes && p.Size != 0:
		return harness.InputErrorf("give one size or all sizes, not both")
	case op.IsAtomic() && (p.AllSizes || p.Size != 0 && p.Size != atomicSize):
		return harness.InputErrorf("the size of an atomic is always %d bytes: omit the size", atomicSize)
	case op.IsReadOrAtomic() && p.Inline > 0:
		return harness.InputErrorf("%s has no data to post inline", p.Test)
	case p.Test.IsLatency() && (p.QPs > 1 || p.PostList > 1 || p.SignalEvery > 1 || p.Bidirectional):
		return harness.InputErrorf("%s has one message in flight: several QPs, post lists, CQ moderation and both directions are for bandwidth tests", p.Test)
	case p.PostList > 0 && p.SignalEvery > 0 && max(p.PostList, p.SignalEvery)%min(p.PostList, p.SignalEvery) != 0:
		return harness.InputErrorf("of the post list (%d) and the CQ moderation (%d), one must be a multiple of the other", p.PostList, p.SignalEvery)
	}
	depth := cmp.Or(p.TxDepth, maxDepth)
	return cmp.Or(
		checkRange("size", p.Size, maxSize),
		checkRange("number of QPs", p.QPs, maxQPs),
		checkRange("tx depth", p.TxDepth, maxDepth),
		checkRange("number of bytes in flight", p.TxBytes, math.MaxInt),
		checkRange("post list, which must fit the tx depth,", p.PostList, depth),
		checkRange("CQ moderation, which must fit the tx depth,", p.SignalEvery, depth),
	)
}

func checkRange(name string, value, limit int) error {
	if value < 0 || value > limit {
		return harness.InputErrorf("the %s is %d: expected 1 to %d", name, value, limit)
	}
	return nil
}
