package hca

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
)

// A ResolvedSGE is one entry of a request's list, checked against its key.
type ResolvedSGE struct {
	Mem    []byte
	Region *Region // nil for inline data
}

// A Request is a WQE whose keys have been checked.
type Request struct {
	*format.WQE
	// ResolvedSGE is the data, unless the WQE has an SGE list.
	ResolvedSGE
	Length uint32
	// Status, unless Success, is the error with which the request completes after all
	// earlier ones.
	Status hw.Status

	sges []ResolvedSGE // used if DataLayout is format.SGEList
}

// Contiguous reports whether r is valid and Mem holds all of its data.
func (r *Request) Contiguous() bool { return r.Status == hw.Success && len(r.Mem) == int(r.Length) }

// A wqeWindow holds the WQEs from the cursor on, decoded as a batch. It belongs to the QP
// whose Transmit is running.
type wqeWindow struct {
	index, end  int
	isRingEmpty bool // the ring had no more WQEs; a later post rings its own doorbell
	request     Request
	wqes        [batchSize]format.WQE
}

func (w *wqeWindow) clear() { w.index, w.end, w.isRingEmpty = 0, 0, false }

// fetchWQEs returns the window's WQEs from the cursor on, and refills an empty window
// first.
func (q *QP) fetchWQEs() []format.WQE {
	w := &q.hca.window
	if w.index == w.end && !w.isRingEmpty {
		maxCount := batchSize
		if q.State != hw.StateRTS {
			maxCount = int(min(q.fetched-q.cursor, batchSize))
		}
		n := q.readWQEs(q.cursor, w.wqes[:maxCount])
		w.index, w.end, w.isRingEmpty = 0, n, n < batchSize
	}
	return w.wqes[w.index:w.end]
}

// Peek returns the request at the cursor, or nil if there is none to execute. Only Transmit
// may call it, and the request is valid until the next Peek.
func (q *QP) Peek() *Request {
	wqes := q.fetchWQEs()
	if len(wqes) == 0 {
		return nil
	}
	r := &q.hca.window.request
	r.WQE = &wqes[0]
	q.resolve(r)
	return r
}

// PeekBatch returns the WQE of r, which Peek returned with a Region, and the consecutive
// WQEs that have r's opcode and one valid SGE in that region. It stops at a fenced or
// solicited WQE, which may be r's.
func (q *QP) PeekBatch(r *Request) []format.WQE {
	wqes, op, region := q.fetchWQEs(), r.Op, r.Region
	for i := range wqes {
		w := &wqes[i]
		if !isBatchable(w, op) || w.DataLayout != format.SingleSGE || w.Segment.LKey != region.Key || !region.Contains(w.Segment.Addr, w.Segment.Len) {
			return wqes[:i]
		}
	}
	return wqes
}

func isBatchable(w *format.WQE, op hw.Opcode) bool {
	return w.Op == op && w.Flags&(hw.Fence|hw.Solicited) == 0
}

// PeekSingleSend is Peek for a connected QP whose only pending request is an OpSend that is
// neither fenced nor solicited. data is nil in any other case, or if the data is not
// contiguous.
func (q *QP) PeekSingleSend() (region *Region, data []byte) {
	wqes := q.fetchWQEs()
	if len(wqes) != 1 || !q.hca.window.isRingEmpty || !isBatchable(&wqes[0], hw.OpSend) {
		return nil, nil
	}
	if w := &wqes[0]; w.DataLayout == format.SingleSGE {
		region, data = q.hca.locate(q.PD, w.Segment.LKey, w.Segment.Addr, w.Segment.Len, 0)
	} else if w.DataLayout == format.InlineData {
		data = w.Inline
	}
	return region, data
}

// Advance moves the cursor past n requests that Peek or PeekBatch returned.
func (q *QP) Advance(n int) {
	q.cursor += Seq(n)
	q.hca.window.index += n
}

// readWQEs decodes WQEs starting at from, records the new ones in q.controls, and returns
// how many it decoded.
func (q *QP) readWQEs(from Seq, wqes []format.WQE) int {
	tag := q.fetchTag
	if from != q.fetched {
		tag = q.slot(from).Tag
	}
	n, next := q.sendRing.Read(tag, wqes)
	if len(q.detached) > 0 {
		q.substituteDetached(from, wqes[:n])
	}
	if known := int(q.fetched - from); n > known {
		all, newWQEs, fetched := q.controls, wqes[known:n], int(q.fetched)
		for i := range newWQEs {
			all[(fetched+i)&(len(all)-1)] = newWQEs[i].Control
		}
		q.fetched, q.fetchTag = from+Seq(n), next
	}
	return n
}

// Reread returns a request that has been fetched and has not completed, with its keys
// checked again. It overwrites the window, so Transmit must not continue after it.
func (q *QP) Reread(seq Seq) *Request {
	w := &q.hca.window
	q.readWQEs(seq, w.wqes[:1])
	w.request.WQE = &w.wqes[0]
	q.resolve(&w.request)
	return &w.request
}

// resolve checks a WQE against the QP and its keys.
func (q *QP) resolve(r *Request) {
	r.Mem, r.Region, r.Length, r.Status, r.sges = nil, nil, 0, hw.Success, r.sges[:0]
	required := localAccessOf(r.Op)
	if r.DataLayout == format.Malformed || !q.Type.Supports(r.Op) || required != 0 && q.Attr.InitiatorDepth == 0 {
		r.Status = hw.LocalQPOperationError
		return
	}

	switch r.DataLayout {
	case format.SingleSGE:
		r.Region, r.Mem = q.resolveSGE(r, r.Segment, required)
	case format.InlineData:
		r.Mem, r.Length = r.Inline, uint32(len(r.Inline))
	default:
		for i := range r.List {
			region, mem := q.resolveSGE(r, r.List[i].Data(), required)
			r.sges = append(r.sges, ResolvedSGE{mem, region})
		}
	}
	if q.Type == hw.UD && r.Length > uint32(q.portMTU) {
		r.Status = hw.LocalLengthError
	}
}

// resolveSGE adds s to r.Length, and returns its region and memory.
func (q *QP) resolveSGE(r *Request, s format.Segment, required hw.Access) (*Region, []byte) {
	region, mem := q.hca.locate(q.PD, s.LKey, s.Addr, s.Len, required)
	if r.Length += s.Len; region == nil {
		r.Status = hw.LocalProtectionError
	}
	return region, mem
}

// localAccessOf returns the access flags that op requires of the request's own buffers.
func localAccessOf(op hw.Opcode) hw.Access {
	if op.IsReadOrAtomic() {
		return hw.LocalWrite
	}
	return 0
}
