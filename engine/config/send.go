package config

import (
	"cmp"

	"github.com/dpeng/dpeng/hw"
)

// DefaultList is the default of [Send.List].
const DefaultList = 64

// Send controls how a [Sender] posts work requests. The zero value selects the defaults.
type Send struct {
	// List is the maximum number of work requests in one post. The default is [DefaultList].
	List int
	// SignalEvery is the maximum number of work requests per completion. The last
	// request of each post is always signaled, and by default no other is.
	SignalEvery int
	// Inline is the length in bytes of the largest send or write to post inline. Zero
	// or less disables inline data.
	Inline int
}

// QPSize returns size with its defaults applied, its inline capacity raised to
// s.Inline, and its send queue depth raised to s.List.
func (s Send) QPSize(size hw.QPSize) hw.QPSize {
	size = size.WithDefaults()
	size.Inline, size.SendDepth = max(size.Inline, s.Inline), max(size.SendDepth, s.listSize())
	return size
}

func (s Send) listSize() int { return cmp.Or(max(s.List, 0), DefaultList) }

// sendQueue is implemented by hw.QP and by an engine's QP.
type sendQueue interface {
	PostSend([]hw.SendWR) (int, error)
}

// A Sender posts to one QP according to a [Send]. It is not safe for concurrent use.
type Sender struct {
	qp              sendQueue
	send            Send
	unsignaledCount int // requests accepted since the last signaled one
}

// NewSender returns a Sender for qp, which is an [hw.QP], an engine's QP, or any value
// with their PostSend method. The QP must have been sized with [Send.QPSize].
func (s Send) NewSender(qp sendQueue) *Sender {
	s.List = s.listSize()
	s.SignalEvery = min(cmp.Or(max(s.SignalEvery, 0), s.List), s.List)
	return &Sender{qp: qp, send: s}
}

// PostSend posts wrs in lists, and sets or clears [hw.Unsignaled] and [hw.Inline] in
// each request. A completion therefore covers its own request and all earlier ones.
//
// It returns the number of requests that the QP accepted. After [hw.ErrQueueFull] a
// completion is guaranteed to follow. The caller must then post the remaining
// requests, because the last accepted one may be unsignaled.
func (s *Sender) PostSend(wrs []hw.SendWR) (posted int, err error) {
	for posted < len(wrs) && err == nil {
		list := wrs[posted:min(len(wrs), posted+s.send.List)]
		s.setFlags(list)
		var n int
		n, err = s.qp.PostSend(list)
		posted += n
		if s.unsignaledCount = (s.unsignaledCount + n) % s.send.SignalEvery; n == len(list) {
			s.unsignaledCount = 0
		}
	}
	return posted, err
}

func (s *Sender) setFlags(list []hw.SendWR) {
	sinceSignal := s.unsignaledCount
	for i := range list {
		wr := &list[i]
		wr.Flags &^= hw.Unsignaled | hw.Inline
		if sinceSignal++; sinceSignal < s.send.SignalEvery && i < len(list)-1 {
			wr.Flags |= hw.Unsignaled
		} else {
			sinceSignal = 0
		}
		if s.send.Inline > 0 && !wr.Op.IsReadOrAtomic() && totalLength(wr.SGL) <= s.send.Inline {
			wr.Flags |= hw.Inline
		}
	}
}

func totalLength(sgl []hw.SGE) (n int) {
	for i := range sgl {
		n += len(sgl[i].Buf)
	}
	return n
}
