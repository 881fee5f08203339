package stream

import (
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/hw"
)

// addControlMessages adds a write to the peer's ring for each segment of unsent bytes, and
// an empty send if only a control message is due. It returns the number of refills that
// they advertise.
func (c *Conn) addControlMessages() (refillCount int) {
	p, in, out := &c.poster, &c.in, &c.out
	for p.wrCount < batchSize && p.inflightMessageCount < recvDepth {
		var flags controlMessage
		if in.usedRecvCount >= refillSize {
			flags = flagRefill
		}
		freed, unsentBytes, isEOFDue := in.consumed-in.advertised, out.written-out.posted, out.eofQueued && !out.eofPosted && c.calls.peek() == nil
		isDue := unsentBytes > 0 || isEOFDue || flags != 0 || freed >= c.window/4 || p.sendInitialMessage
		if !isDue || p.credits == 0 || p.credits == 1 && flags == 0 {
			break
		}
		if flags != 0 {
			in.usedRecvCount -= refillSize
			refillCount++
		}
		offset := out.posted & (c.window - 1)
		n := min(unsentBytes, c.window-offset, maxSegmentSize)
		if isEOFDue && n == unsentBytes {
			flags, out.eofPosted = flags|flagEOF, true
		}
		in.advertised, out.posted = in.consumed, out.posted+n
		p.credits, p.inflightMessageCount, p.sendInitialMessage = p.credits-1, p.inflightMessageCount+1, false

		wr := p.addWR(out.posted, hw.OpSendImm, hw.SGE{Buf: out.ring[offset:][:n], LKey: out.lkey})
		wr.Imm = uint32(flags | controlMessage(freed))
		if n > 0 {
			wr.Op, wr.Remote = hw.OpWriteImm, out.peerRing.Add(int(offset))
			if n <= uint64(c.maxInlineSize) {
				wr.Flags = hw.Inline
			}
		}
	}
	return refillCount
}

// handleRecvCompletion applies a control message from the peer, and the bytes written with
// it.
func (c *Conn) handleRecvCompletion(completion *hw.Completion) {
	p, in, out := &c.poster, &c.in, &c.out
	flags, n := controlMessage(completion.Imm), uint64(completion.Len)
	freed := uint64(flags & freedBytesMask)
	if flags&flagRefill != 0 {
		p.credits += refillSize
	}
	if c.failure != nil {
		return
	}
	if err := c.checkRecvCompletion(completion, freed); err != nil {
		c.fail(fmt.Errorf("%v: %w: %w", c.conn.RemoteAddr(), ErrProtocol, err))
		return
	}
	p.peerReady = true
	in.usedRecvCount++
	if n > 0 || flags&flagEOF != 0 {
		in.received, in.eofReceived = in.received+n, flags&flagEOF != 0
		c.notify(&in.ready)
	}
	if freed > 0 {
		out.freed += freed
		c.notify(&out.ready)
		c.finishSends()
	}
}

// checkRecvCompletion returns how a receive completion, which frees freed bytes of the send
// window, violates the protocol.
func (c *Conn) checkRecvCompletion(completion *hw.Completion, freed uint64) error {
	switch used := c.in.received + uint64(completion.Len) - c.in.advertised; {
	case !completion.Flags.Has(hw.HasImm):
		return errors.New("a message has no immediate")
	case used > c.window:
		return fmt.Errorf("the peer sent %d bytes into a window of %d", used, c.window)
	case completion.Len > 0 && c.in.eofReceived:
		return fmt.Errorf("the peer sent %d bytes after its EOF", completion.Len)
	case freed > c.out.posted-c.out.freed:
		return fmt.Errorf("the peer freed %d bytes, expected at most %d", freed, c.out.posted-c.out.freed)
	case c.poster.credits > recvDepth:
		return fmt.Errorf("the peer granted %d receive credits, expected at most %d", c.poster.credits, recvDepth)
	}
	return nil
}

// handleSendCompletion records that the peer has acknowledged the stream up to position
// end, which is the ID of a control message's work request.
func (c *Conn) handleSendCompletion(end uint64) {
	c.poster.inflightMessageCount--
	c.out.acked = end
	c.notify(&c.out.ready)
	c.finishSends()
	c.reportProgress()
}
