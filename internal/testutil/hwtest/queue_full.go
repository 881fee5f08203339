package hwtest

import "github.com/dpeng/dpeng/hw"

// testQueueFull posts more requests than fit. Every round must have the same capacity.
func testQueueFull(s suite) {
	const depth, excess, rounds = 5, 3, 3
	shallow := hw.QPSize{SendDepth: depth, RecvDepth: depth}

	// Each function returns a connection with capacity for depth sends and depth receives.
	for name, connect := range map[string]func(*fixture, hw.QPType) *conn{
		"work queues": func(f *fixture, typ hw.QPType) *conn {
			return f.newPair(
				hw.QPConfig{Type: typ, SendCQ: f.nodeA.newCQ(100), QPSize: shallow},
				hw.QPConfig{Type: typ, SendCQ: f.nodeB.newCQ(100), QPSize: shallow})
		},
		"CQs": func(f *fixture, typ hw.QPType) *conn {
			return f.newPair(
				hw.QPConfig{Type: typ, SendCQ: f.nodeA.newCQ(depth)},
				hw.QPConfig{Type: typ, SendCQ: f.nodeB.newCQ(depth)})
		},
	} {
		s.testEachType(name, func(f *fixture, typ hw.QPType) {
			c := connect(f, typ).start()
			for range rounds {
				c.overfill(depth, excess)
			}
		})
	}
	s.test("SRQ", func(f *fixture) {
		c := f.newPair(hw.QPConfig{QPSize: shallow}, hw.QPConfig{SRQ: f.nodeB.newSRQ(hw.SRQConfig{Depth: depth})}).start()
		for range rounds {
			c.overfill(depth, excess)
		}
	})
	s.testEachType("unsignaled requests hold their slots", func(f *fixture, typ hw.QPType) {
		c := f.newPair(hw.QPConfig{Type: typ, QPSize: shallow}, hw.QPConfig{Type: typ}).start()
		for range rounds {
			unsignaled := transfer{op: hw.OpSend, flags: hw.Unsignaled}
			c.newBatch(unsignaled, unsignaled, unsignaled).run()
			f.waitForIdle()
			c.overfillSendQueue(depth-3, excess)
		}
	})
	s.test("one CQ for many queues", func(f *fixture) {
		cfg := hw.QPConfig{SendCQ: f.nodeA.newCQ(depth)}
		c, other := f.newPair(cfg, hw.QPConfig{}).start(), f.newPair(cfg, hw.QPConfig{}).start()
		held := other.reversed().newBatch(emptySends(2)...)
		held.postRecvs()
		c.overfillSendQueue(depth-2, excess)

		must(f, other.a.qp.Close())
		other.a.expectRecvs(failedCompletions(hw.Flushed, held.expectedRecvs)...)
		c.overfillSendQueue(depth, excess)
	})
}

// overfill posts capacity+excess receives and sends, and checks that exactly capacity of each
// are accepted and succeed.
func (c *conn) overfill(capacity, excess int) {
	c.Helper()
	p := c.newBatch(emptySends(capacity + excess)...)
	n, err := c.b.tryRecv(p.recvs)
	c.expectPosted(n, err, capacity, hw.ErrQueueFull)
	p.overfillSends(capacity)
}

// overfillSendQueue is like overfill, for the send queue only.
func (c *conn) overfillSendQueue(capacity, excess int) {
	c.Helper()
	p := c.newBatch(emptySends(capacity + excess)...)
	c.b.postRecv(p.recvs[:capacity]...)
	p.overfillSends(capacity)
}

func (p *batch) overfillSends(capacity int) {
	p.Helper()
	n, err := p.a.qp.PostSend(p.sends)
	p.expectPosted(n, err, capacity, hw.ErrQueueFull)
	p.waitForIdle()
	n, err = p.a.qp.PostSend(p.sends[capacity:])
	p.expectPosted(n, err, 0, hw.ErrQueueFull) // The requests have completed, but have not been polled.
	p.expectedSends, p.expectedRecvs = p.expectedSends[:capacity], p.expectedRecvs[:capacity]
	p.check()
}
