package shm

import (
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/hw/internal/format"
	"github.com/dpeng/dpeng/hw/soft/internal/hca"
	"github.com/dpeng/dpeng/internal/memutil"
)

// Most traffic consists of consecutive single-SGE sends without immediate. Both sides
// handle those in tight loops, which use the same packet format as encodePacket and parse.

// encodeSends is encodePacket for up to maxCount consecutive single-SGE sends, starting
// with r. It returns their number and their total size.
func (c *conn) encodeSends(s *session, buffer []byte, r *hca.Request, maxCount int, budget *int) (n, size int) {
	if r.Op != hw.OpSend || r.Region == nil || c.offset > 0 || c.qp.Type == hw.UD {
		return 0, 0
	}
	batch := c.qp.PeekBatch(r)
	batch = batch[:min(len(batch), maxCount, len(buffer)/(packetHeaderSize+maxInRingBytes))]
	if r.Length <= maxInRingBytes {
		r.Region.TryAccess(func() { n, size = encodeShortSends(buffer, batch, r.Region) })
	} else if s.shareRegion(r.Region) && r.Region.IsFullyShared() {
		n, size = encodeLongSends(buffer, batch, budget)
	}
	if n > 0 {
		c.qp.Advance(n)
		c.twoSidedEnd = c.qp.Cursor()
	}
	return n, size
}

func encodeShortSends(buffer []byte, batch []format.WQE, region *hca.Region) (n, size int) {
	prefetchedBytes := 0
	for i := range batch {
		from := &batch[i].Segment
		if from.Len > maxInRingBytes {
			return i, size
		}
		for prefetchedBytes < size {
			prefetchedBytes += prefetchForWrite(buffer[prefetchedBytes:])
		}
		packet := (*[packetHeaderSize + maxInRingBytes]byte)(buffer[size : size+packetHeaderSize+maxInRingBytes])
		newPacketHeader(hw.OpSend, 0, from.Len).put(packet[:])
		size += packetHeaderSize + paddedSize(from.Len)
		copy(packet[packetHeaderSize:], region.At(from.Addr, from.Len))
	}
	return len(batch), size
}

func encodeLongSends(buffer []byte, batch []format.WQE, budget *int) (n, size int) {
	for i := range batch {
		from := &batch[i].Segment
		if from.Len <= maxInRingBytes || int(from.Len) > *budget {
			return i, size
		}
		newPacketHeader(hw.OpSend, byReference, from.Len).put(buffer[size:])
		encodeReference(buffer[size+packetHeaderSize:], from.Addr, from.LKey)
		size += referencePacketSize
		*budget -= int(from.Len)
	}
	return len(batch), size
}

// startsWithSend reports whether receiveSends may apply to the first packet of b.
func (c *conn) startsWithSend(b []byte) bool {
	return len(b) >= packetHeaderSize && packetHeader(le.Uint64(b)).op() == hw.OpSend && c.qp.Type != hw.UD
}

// receiveSends is parse and executeSend for up to maxCount leading single-packet sends in
// b. It returns the number delivered and their total size. It stops before any packet that
// would fail, which the general path then reports.
func (c *conn) receiveSends(s *session, header *batchHeader, b []byte, maxCount int) (n, size int) {
	messages := s.link.extents[:min(maxCount, maxBatchPackets)]
	if n = findShortSends(b, messages); n > 0 {
		if n = c.qp.CopyToRecvs(b, messages[:n]); n > 0 {
			size = memutil.AlignUp(messages[n-1].End, 8)
		}
	} else if found, source := findLongSends(s, b, messages); found > 0 {
		if n = c.qp.CopyToRecvs(source.Mem, messages[:found]); source.checkReference(header).outcome != accepted {
			c.qp.ClearRecvs(messages[:n])
			n = 0
		}
		size = n * referencePacketSize
	}
	if n > 0 {
		c.qp.CompleteRecvs(messages[:n])
		c.expectedPSN += hw.PSN(n)
		c.inSend, c.inWrite = false, false
	}
	return n, size
}

// findShortSends stores in messages the extents, within b, of the leading sends whose data
// is in the ring.
func findShortSends(b []byte, messages []hca.Extent) (n int) {
	for offset := 0; n < len(messages) && len(b)-offset >= packetHeaderSize; {
		p := packetHeader(le.Uint64(b[offset:]))
		length, size := int(p.length()), packetHeaderSize+paddedSize(p.length())
		if !p.isSend(0) || size > len(b)-offset {
			break
		}
		// Predicting that the next header is identical lets the CPU load it without waiting
		// for this one's length.
		for isIdentical := true; isIdentical; {
			messages[n] = hca.Extent{Start: offset + packetHeaderSize, End: offset + packetHeaderSize + length}
			n, offset = n+1, offset+size
			isIdentical = n < len(messages) && size <= len(b)-offset && packetHeader(le.Uint64(b[offset:offset+packetHeaderSize])) == p
		}
	}
	return n
}

const referencePacketSize = packetHeaderSize + referenceSize

// findLongSends stores in messages the extents, within source, of the leading sends that
// refer to one region.
func findLongSends(s *session, b []byte, messages []hca.Extent) (n int, source *importedRegion) {
	for ; n < len(messages) && len(b) >= referencePacketSize; n, b = n+1, b[referencePacketSize:] {
		p, addr, key := packetHeader(le.Uint64(b)), le.Uint64(b[8:]), hw.Key(le.Uint32(b[16:]))
		if !p.isSend(byReference) || p.length() > maxBatchBytes {
			break
		}
		if source == nil {
			source = s.findImport(key)
		}
		if source == nil || source.key != key || !source.Contains(addr, p.length()) {
			break
		}
		start := int(addr - source.Base)
		messages[n] = hca.Extent{Start: start, End: start + int(p.length())}
	}
	return n, source
}
