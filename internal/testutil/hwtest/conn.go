package hwtest

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/dpeng/dpeng/hw"
)

var (
	qpTypes  = []hw.QPType{hw.RC, hw.UC, hw.UD}
	typeCaps = map[hw.QPType]hw.Caps{hw.UC: hw.CapUC, hw.UD: hw.CapUD}

	// defaultQPSize is the QP size in tests that do not depend on it.
	defaultQPSize = hw.QPSize{SendDepth: 64, RecvDepth: 64, SendSGEs: 4, RecvSGEs: 4, Inline: 256}
)

// An endpoint is a QP with its CQs and regions.
type endpoint struct {
	*node
	qp   hw.QP
	cfg  hw.QPConfig
	self hw.Endpoint
	attr hw.QPAttr
	dest *hw.Dest // the peer, on UD
	mem  []*region
}

// newEndpoint creates a QP. If cfg.SendCQ is nil, each queue gets its own CQ.
func (n *node) newEndpoint(cfg hw.QPConfig) *endpoint {
	n.requireCaps(typeCaps[cfg.Type])
	cfg.QPSize = cmp.Or(cfg.QPSize, defaultQPSize).WithDefaults()
	if cfg.SendCQ == nil {
		cfg.SendCQ = n.newCQ(cfg.SendDepth)
		if cfg.RecvCQ == nil {
			cfg.RecvCQ = n.newCQ(cfg.RecvDepth)
		}
	}
	qp, err := n.pd.NewQP(cfg)
	must(n, err)
	return &endpoint{node: n, qp: qp, cfg: qp.Config()}
}

func (e *endpoint) modify(to hw.State) {
	e.Helper()
	must(e, e.qp.Modify(to, e.attr))
}

func (e *endpoint) query() (hw.State, hw.QPAttr) {
	state, attr, err := e.qp.Query()
	must(e, err)
	return state, attr
}

func (e *endpoint) expectState(expected hw.State) {
	e.Helper()
	actual, _ := e.query()
	expectEqual(e, "state", actual, expected)
}

func (e *endpoint) event(kind hw.EventKind) hw.Event {
	return hw.Event{Kind: kind, Num: uint32(e.qp.Num())}
}

func (e *endpoint) postSend(wrs ...hw.SendWR) {
	e.Helper()
	n, err := e.qp.PostSend(wrs)
	e.expectPosted(n, err, len(wrs), nil)
}

// tryRecv posts wrs to the QP's SRQ, or to its receive queue if it has none.
func (e *endpoint) tryRecv(wrs []hw.RecvWR) (int, error) {
	if e.cfg.SRQ != nil {
		return e.cfg.SRQ.PostRecv(wrs)
	}
	return e.qp.PostRecv(wrs)
}

func (e *endpoint) postRecv(wrs ...hw.RecvWR) {
	e.Helper()
	n, err := e.tryRecv(wrs)
	e.expectPosted(n, err, len(wrs), nil)
}

// expectPosted checks the results of a post.
func (f *fixture) expectPosted(n int, err error, expectedCount int, expectedErr error) {
	f.Helper()
	f.expectError("post", err, expectedErr)
	expectEqual(f, "requests accepted", n, expectedCount)
}

func (e *endpoint) expectSends(expected ...hw.Completion) {
	e.Helper()
	e.expectCompletions("send", e.cfg.SendCQ, expected)
}

func (e *endpoint) expectRecvs(expected ...hw.Completion) {
	e.Helper()
	e.expectCompletions("receive", e.cfg.RecvCQ, expected)
}

// expectCompletions checks that cq yields exactly the expected completions.
func (e *endpoint) expectCompletions(queue string, cq hw.CQ, expected []hw.Completion) {
	e.Helper()
	actual := make([]hw.Completion, len(expected)+1)
	n, err := pollAtLeast(cq, actual, len(expected))
	for i := range min(n, len(expected)) {
		if actualFields, expectedFields := e.normalizeCompletion(actual[i]), e.normalizeCompletion(expected[i]); actualFields != expectedFields {
			e.Fatalf("%s completion %d of %d:\n  actual %+v\nexpected %+v", queue, i+1, len(expected), actualFields, expectedFields)
		}
	}
	if err != nil {
		e.Fatalf("%s queue: %v; expected next: %+v", queue, err, expected[min(n, len(expected)):])
	}
	if n > len(expected) {
		e.Fatalf("unexpected %s completion %+v", queue, actual[n-1])
	}
}

// normalizeCompletion zeroes the fields of c that are undefined for its status and opcode.
func (e *endpoint) normalizeCompletion(c hw.Completion) hw.Completion {
	if c.Status != hw.Success {
		return hw.Completion{ID: c.ID, QPN: c.QPN, Status: c.Status, Op: c.Op}
	}
	if c.Flags&(hw.HasImm|hw.Invalidated) == 0 {
		c.Imm = 0
	}
	if e.cfg.Type != hw.UD || !c.Op.IsRecv() {
		c.SrcQPN, c.SLID, c.SL = 0, 0, 0
	}
	if e.cfg.Type != hw.GSI {
		c.PKeyIndex = 0
	}
	if e.port.LinkLayer != hw.InfiniBand {
		c.SLID, c.SL = 0, 0
	}
	return c
}

// pollAtLeast polls into dst until it holds at least expected completions.
func pollAtLeast(cq hw.CQ, dst []hw.Completion, expected int) (n int, err error) {
	done := retryUntil(func() bool {
		var more int
		more, err = cq.Poll(dst[n:])
		n += more
		return n >= expected || err != nil
	})
	if !done {
		err = fmt.Errorf("timed out after %d of %d completions", n, expected)
	}
	return n, err
}

// postAndWait posts wr and returns the error of its completion. It may be called from any
// goroutine.
func (e *endpoint) postAndWait(wr hw.SendWR) error {
	if _, err := e.qp.PostSend([]hw.SendWR{wr}); err != nil {
		return err
	}
	var done [1]hw.Completion
	if _, err := pollAtLeast(e.cfg.SendCQ, done[:], 1); err != nil {
		return err
	}
	return done[0].Err()
}

// failedCompletions returns a copy of cs in which the first has status and the rest are
// flushed.
func failedCompletions(status hw.Status, cs []hw.Completion) []hw.Completion {
	cs = slices.Clone(cs)
	for i := range cs {
		cs[i].Status, status = status, hw.Flushed
		if cs[i].Op.IsRecv() {
			cs[i].Op = hw.OpRecv
		}
	}
	return cs
}

// A conn is a pair of QPs with attributes that address each other. Requests go from a to b.
type conn struct {
	*fixture
	a, b *endpoint
}

// An attrOverride changes the attributes of both endpoints before they connect.
type attrOverride func(a, b *hw.QPAttr)

// connect returns a connection from nodeA to nodeB.
func (f *fixture) connect(typ hw.QPType, overrides ...attrOverride) *conn {
	return f.newPair(hw.QPConfig{Type: typ}, hw.QPConfig{Type: typ}).start(overrides...)
}

// newPair creates a QP on each device and leaves both in RESET.
func (f *fixture) newPair(a, b hw.QPConfig) *conn {
	return exchangeAddresses(f.nodeA.newEndpoint(a), f.nodeB.newEndpoint(b))
}

// exchangeAddresses sets each endpoint's attributes to address the other, with new PSNs.
func exchangeAddresses(a, b *endpoint) *conn {
	for _, e := range []*endpoint{a, b} {
		var err error
		e.self, err = hw.NewEndpoint(e.dev, e.qp, portNum, hw.AnyGID)
		must(e, err)
	}
	for e, peer := range map[*endpoint]*endpoint{a: b, b: a} {
		e.attr = hw.NewQPAttr(e.self, peer.self)
		if e.cfg.Type == hw.UD {
			e.dest = &hw.Dest{AH: e.newAH(e.attr.Path), QPN: peer.qp.Num(), QKey: hw.DefaultQKey}
		}
	}
	return &conn{a.fixture, a, b}
}

// start applies overrides and moves both QPs to RTS.
func (c *conn) start(overrides ...attrOverride) *conn {
	for _, override := range overrides {
		if override != nil {
			override(&c.a.attr, &c.b.attr)
		}
	}
	must(c, hw.Connect(c.a.qp, c.a.attr))
	must(c, hw.Connect(c.b.qp, c.b.attr))
	return c
}

// restart resets both QPs and reconnects them.
func (c *conn) restart() {
	c.Helper()
	c.a.modify(hw.StateReset)
	c.b.modify(hw.StateReset)
	exchangeAddresses(c.a, c.b).start()
}

func (c *conn) reversed() *conn { return &conn{c.fixture, c.b, c.a} }

func (c *conn) typ() hw.QPType { return c.a.cfg.Type }

func (c *conn) mtu() int { return int(c.a.attr.MTU) }

// maxMessageSize returns the largest message size whose delivery the tests can rely on.
func (c *conn) maxMessageSize() int {
	switch {
	case c.typ() == hw.UD:
		return c.mtu()
	case c.typ() == hw.UC && c.a.port.LinkLayer == hw.Ethernet:
		return 64 << 10 // UC has no flow control here, so a longer burst may be dropped.
	default:
		return c.a.info.Limits.MaxMessageSize
	}
}

// largeMessageSize returns a size that selects a device's path for large messages.
func (c *conn) largeMessageSize() int { return min(40_001, c.maxMessageSize()) }
