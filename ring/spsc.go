package ring

import (
	"errors"
	"fmt"

	"github.com/dpeng/dpeng/internal/memutil"
)

// An SPSC ring carries records from one producer to one consumer through shared memory,
// which starts zeroed:
//
//	consumer's position | SPSCCapacity bytes of records | overflow area
//
// A record starts on a cache line, with a header that holds a sequence tag and the length.
// The header replaces a producer index: the consumer polls the next header's location, so a
// short record arrives in the cache line that signals it. A record is never split; the last
// one before the ring wraps extends into the overflow area.
const (
	// SPSCCapacity is the number of bytes of records that a ring holds.
	SPSCCapacity = 256 << 10
	// MaxRecordSize is the length of the longest record.
	MaxRecordSize = 32<<10 - recordHeaderSize
	// SPSCSize is the number of bytes of memory that a ring needs.
	SPSCSize = indexSize + SPSCCapacity + recordHeaderSize + MaxRecordSize

	maxPrefetch      = 4 << 10
	recordHeaderSize = 8
	indexSize        = 2 * CacheLine // Lines are prefetched in pairs.
)

// ErrCorrupt reports that the producer wrote an invalid record header.
var ErrCorrupt = errors.New("ring: corrupt record header")

// A Position counts the bytes that have passed through a ring. It wraps.
type Position uint32

// Reached reports whether p is at or past q.
func (p Position) Reached(q Position) bool { return int32(p-q) >= 0 }

// sequenceTag is the half of a record header that distinguishes it from stale data. It is
// never zero.
func (p Position) sequenceTag() uint32 { return uint32(p) | 1 }

// after returns the position that follows a record of n bytes at p.
func (p Position) after(n int) Position {
	return p + Position(memutil.AlignUp(recordHeaderSize+n, CacheLine))
}

type spscRing struct {
	consumed *Word32
	records  []byte
}

func newSPSCRing(mem []byte) spscRing {
	return spscRing{At32(mem), mem[indexSize:SPSCSize]}
}

func (p *spscRing) header(position Position) *Word64 { return At64(p.records[position%SPSCCapacity:]) }

func (p *spscRing) body(position Position, n int) []byte {
	return p.records[position%SPSCCapacity+recordHeaderSize:][:n:n]
}

func (p *spscRing) addr(position Position) uint64 {
	return memutil.Addr(p.records) + uint64(position%SPSCCapacity)
}

func (p *spscRing) prefetch(position Position) { memutil.PrefetchLine(p.addr(position)) }

// A Producer is the writing side of an SPSC ring. One goroutine at a time may use it.
type Producer struct {
	spscRing
	head  Position
	freed Position
}

// NewProducer returns the writing side of the ring in the first [SPSCSize] bytes of mem.
func NewProducer(mem []byte) Producer { return Producer{spscRing: newSPSCRing(mem)} }

// Reserve returns a buffer of [MaxRecordSize] bytes for the next record, or nil if the ring
// is full.
func (p *Producer) Reserve() []byte {
	// One cache line stays free, so that the next header's location is never in use.
	if p.head.after(MaxRecordSize)+CacheLine-p.freed > SPSCCapacity {
		return nil
	}
	return p.body(p.head, MaxRecordSize)
}

// NextAddr returns the address of the next record's first cache line, for prefetching.
func (p *Producer) NextAddr() uint64 { return p.addr(p.head) }

// Publish passes the first n reserved bytes to the consumer, and returns the position that
// follows them. It is a full barrier.
func (p *Producer) Publish(n int) Position {
	position := p.head
	p.head = position.after(n)
	// Payload from before the last wrap must not be mistaken for the next header.
	if next := p.header(p.head); uint32(next.Load()) == p.head.sequenceTag() {
		next.Store(0)
	}
	p.header(position).Store(uint64(n)<<32 | uint64(position.sequenceTag()))
	p.prefetch(p.head + 2*CacheLine) // for the check above, if the next record is short
	return p.head
}

// Consumed returns the position up to which the consumer has released records. Those
// records, with any response written into them, belong to the producer again.
func (p *Producer) Consumed() Position { return Position(p.consumed.Load()) }

// Free lets Reserve reuse the records before a position that Publish returned.
func (p *Producer) Free(end Position) { p.freed = end }

// A Consumer is the reading side of an SPSC ring. One goroutine at a time may use it.
type Consumer struct {
	spscRing
	tail Position
}

// NewConsumer returns the reading side of the ring in the first [SPSCSize] bytes of mem.
func NewConsumer(mem []byte) Consumer { return Consumer{spscRing: newSPSCRing(mem)} }

// Ready reports whether a record is available.
func (c *Consumer) Ready() bool { return uint32(c.header(c.tail).Load()) == c.tail.sequenceTag() }

// PollWithPrefetch is Ready for a consumer that busy-polls. It also prefetches the record's
// second cache line, so that both arrive together.
func (c *Consumer) PollWithPrefetch() bool {
	c.prefetch(c.tail + CacheLine)
	return c.Ready()
}

// Next returns the next record, after Ready has returned true. The consumer may read it,
// and write a response into it, until Release.
func (c *Consumer) Next() ([]byte, error) {
	n := int(c.header(c.tail).Load() >> 32)
	if n > MaxRecordSize {
		return nil, fmt.Errorf("%w: the length is %d, expected at most %d", ErrCorrupt, n, MaxRecordSize)
	}
	record := c.body(c.tail, n)
	if n >= 3*CacheLine { // Otherwise the parser would fetch the lines one at a time.
		memutil.PrefetchLines(memutil.Addr(record)+2*CacheLine, min(n, maxPrefetch)/CacheLine-1)
	}
	c.tail = c.tail.after(n)
	return record, nil
}

// Position returns the position that follows the last record from Next.
func (c *Consumer) Position() Position { return c.tail }

// Release returns every record from Next to the producer. It is a full barrier.
func (c *Consumer) Release() {
	c.consumed.Store(uint32(c.tail))
	c.prefetch(c.tail)
}
