// Package pool lends buffers of registered memory.
//
// Registration is slow, so a pool registers a few large regions on demand, up to a
// limit, and divides them with a buddy allocator. Size classes are the powers of two
// from 512 bytes. All classes share the regions: a block that one class returns is
// available to every other.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/dpeng/dpeng/hw"
)

const (
	hugePageSize = 2 << 20
	// regionsPerPool is the approximate number of regions in a large pool.
	regionsPerPool = 64
	maxBufferSize  = 1 << 30
	// maxAwaitedRegionSize is the largest region for whose registration by another
	// goroutine TryGet waits. Such a registration lasts a few milliseconds.
	maxAwaitedRegionSize = 16 << 20
)

// ErrExhausted means that the pool has no free buffer of the requested size now.
var ErrExhausted = errors.New("the buffer pool is exhausted")

var (
	errClosed      = fmt.Errorf("buffer pool: %w", hw.ErrClosed)
	errRegistering = fmt.Errorf("%w until another goroutine has registered the next region", ErrExhausted)
	// errMustGrow means that no block is free and Limit allows another region.
	errMustGrow = errors.New("the buffer pool must grow")
)

// An Allocator provides a pool's regions: an *engine.Engine, an *engine.Domain or
// an [hw.PD].
type Allocator interface {
	Alloc(size int, access hw.Access) (hw.MR, error)
}

// Config describes a pool. The zero value selects the defaults.
type Config struct {
	// Limit is the maximum number of bytes that the pool registers. The default is 256 MiB.
	Limit int
	// MaxBuffer is the maximum size of a buffer, up to 1 GiB. The default is 4 MiB, or
	// less if Limit is smaller.
	MaxBuffer int
	// Access holds the access flags in addition to [hw.LocalWrite]. The buffers of a region
	// share its keys, so a peer that is given one buffer has this access to all of them.
	Access hw.Access
}

// A Buffer is registered memory on loan. It is not cleared between loans. Its memory
// stays mapped until [Pool.Put], even after the engine has closed.
type Buffer struct {
	hw.SGE // Buf is aligned to its size class, or to a page

	region     *region
	generation uint64 // unique among the pool's loans, and never 0
	offset     int
	class      sizeClass
}

// Slice returns the SGE for b.Buf[i:j].
func (b Buffer) Slice(i, j int) hw.SGE { return hw.SGE{Buf: b.Buf[i:j], LKey: b.LKey} }

// Remote returns b's address and rkey, for a peer's requests.
func (b Buffer) Remote() hw.Remote { return b.region.Remote().Add(b.offset) }

// A Pool lends buffers to any number of goroutines. Once it has grown, it does
// not allocate.
type Pool struct {
	config     Config
	allocator  Allocator
	regionSize int

	firstWaiter chan struct{} // a semaphore, held by the Get that has waited longest
	freed       chan struct{} // wakes that Get after a Put
	closed      chan struct{} // closed when isClosed is set

	// mu guards the fields below and each region's blocks and generations. It is acquired
	// after firstWaiter, and is not held while memory is registered or unmapped.
	mu             sync.Mutex
	regions        []*region
	registration   *registration // nil unless the pool is growing
	stats          Stats
	lastGeneration uint64
	// isQueueing is set from when a Get finds the pool at its limit until no Get waits.
	// Meanwhile only the holder of firstWaiter gets a buffer.
	isQueueing bool
	isClosed   bool
}

// Stats is a snapshot of a pool's usage.
type Stats struct {
	Registered int // bytes
	Lent       int // bytes, with each buffer rounded up to its size class
	Waiting    int // blocked calls of Get
}

// New returns a pool that has registered no memory yet.
func New(allocator Allocator, cfg Config) (*Pool, error) {
	cfg.Limit = cmp.Or(cfg.Limit, 256<<20)
	if cfg.Limit < minBlockSize {
		return nil, fmt.Errorf("%w: the pool's Limit is %d, expected %d or more", hw.ErrInvalid, cfg.Limit, minBlockSize)
	}
	largest := min(floorClass(cfg.Limit).size(), maxBufferSize)
	cfg.MaxBuffer = cmp.Or(cfg.MaxBuffer, min(4<<20, largest))
	if cfg.MaxBuffer < 1 || cfg.MaxBuffer > largest {
		return nil, fmt.Errorf("%w: the pool's MaxBuffer is %d, expected 1 to %d", hw.ErrInvalid, cfg.MaxBuffer, largest)
	}
	return &Pool{
		config:      cfg,
		allocator:   allocator,
		regionSize:  ceilClass(max(cfg.MaxBuffer, hugePageSize, min(cfg.Limit/regionsPerPool, maxBufferSize))).size(),
		firstWaiter: make(chan struct{}, 1),
		freed:       make(chan struct{}, 1),
		closed:      make(chan struct{}),
	}, nil
}

// TryGet returns a buffer of size bytes, and registers a region if it needs one. It never
// waits for a Put, so it suits a completion handler. It returns [ErrExhausted] if the pool
// is at its limit, or if it needs a region of over 16 MiB that another goroutine is still
// registering. After the pool or its engine has closed, it returns [hw.ErrClosed].
func (p *Pool) TryGet(size int) (Buffer, error) {
	for {
		p.mu.Lock()
		b, err := p.lend(size, false)
		if !errors.Is(err, errMustGrow) {
			p.mu.Unlock()
			return b, err
		}
		pending, isNew := p.beginRegistration()
		p.mu.Unlock()
		if isNew {
			p.registerRegion(pending)
		} else if pending.class.size() > maxAwaitedRegionSize {
			return Buffer{}, errRegistering
		}
		if <-pending.done; pending.err != nil {
			return Buffer{}, pending.err
		}
	}
}

// Get is like TryGet, but waits until a buffer is free or ctx is done. Waiting calls are
// served in FIFO order, so small buffers do not starve a large one. A registration that
// ctx interrupts continues in the background and serves later calls.
func (p *Pool) Get(ctx context.Context, size int) (Buffer, error) {
	p.mu.Lock()
	b, err := p.lend(size, false)
	if !isTemporary(err) {
		p.mu.Unlock()
		return b, err
	}
	p.stats.Waiting++
	p.isQueueing = p.isQueueing || errors.Is(err, ErrExhausted)
	p.mu.Unlock()
	defer p.removeWaiter()

	select {
	case p.firstWaiter <- struct{}{}:
		defer func() { <-p.firstWaiter }()
		return p.waitForBuffer(ctx, size)
	case <-ctx.Done():
		return Buffer{}, context.Cause(ctx)
	}
}

func isTemporary(err error) bool {
	return err != nil && (errors.Is(err, ErrExhausted) || errors.Is(err, errMustGrow))
}

func (p *Pool) removeWaiter() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stats.Waiting--; p.stats.Waiting == 0 {
		p.isQueueing = false
	}
}

// waitForBuffer is the slow path of Get, for the holder of p.firstWaiter.
func (p *Pool) waitForBuffer(ctx context.Context, size int) (Buffer, error) {
	for ctx.Err() == nil {
		var pending *registration
		var registered <-chan struct{}
		p.mu.Lock()
		b, err := p.lend(size, true)
		if errors.Is(err, errMustGrow) {
			var isNew bool
			if pending, isNew = p.beginRegistration(); isNew {
				go p.registerRegion(pending)
			}
			registered = pending.done
		}
		p.isQueueing = p.isQueueing || errors.Is(err, ErrExhausted)
		p.mu.Unlock()
		if !isTemporary(err) {
			return b, err
		}
		select {
		case <-registered:
			if pending.err != nil {
				return Buffer{}, pending.err
			}
		case <-p.freed:
		case <-p.closed:
		case <-ctx.Done():
		}
	}
	return Buffer{}, context.Cause(ctx)
}

// lend allocates a buffer from the existing regions. The caller holds p.mu.
func (p *Pool) lend(size int, isFirstWaiter bool) (Buffer, error) {
	switch {
	case p.isClosed:
		return Buffer{}, errClosed
	case size < 0:
		return Buffer{}, fmt.Errorf("%w: the buffer size is %d, expected 0 or more", hw.ErrInvalid, size)
	case size > p.config.MaxBuffer:
		return Buffer{}, fmt.Errorf("%w: the buffer size is %d, and the pool's MaxBuffer is %d", hw.ErrLimit, size, p.config.MaxBuffer)
	}
	class, mayAllocate := ceilClass(size), isFirstWaiter || !p.isQueueing
	for _, r := range p.regions {
		if !mayAllocate || !r.blocks.hasFreeBlock(class) {
			continue
		}
		if !r.Retain() {
			p.markClosed()
			return Buffer{}, errClosed
		}
		offset := r.blocks.allocate(class)
		p.lastGeneration++
		r.generations[offset/minBlockSize] = p.lastGeneration
		p.stats.Lent += class.size()
		return Buffer{r.SGE(offset, size), r, p.lastGeneration, offset, class}, nil
	}
	switch {
	case p.isDeviceClosed():
		p.markClosed()
		return Buffer{}, errClosed
	case mayAllocate && p.nextRegionClass() >= class:
		return Buffer{}, errMustGrow
	}
	return Buffer{}, ErrExhausted
}

// markClosed fails all waiting and future calls of Get. The caller holds p.mu.
func (p *Pool) markClosed() {
	if !p.isClosed {
		p.isClosed = true
		close(p.closed)
	}
}

// Put returns a buffer that no request uses any more. It ignores the zero Buffer. If b is
// from another pool or was already returned, Put changes nothing and returns
// [hw.ErrInvalid], even if b's memory has been lent again.
func (p *Pool) Put(b Buffer) error {
	if b.region == nil {
		return nil
	}
	if b.region.pool != p {
		return fmt.Errorf("%w: Put of the buffer at %#x, which belongs to another pool", hw.ErrInvalid, b.Remote().Addr)
	}
	p.mu.Lock()
	generation := &b.region.generations[b.offset/minBlockSize]
	if *generation != b.generation {
		p.mu.Unlock()
		return fmt.Errorf("%w: Put of the buffer at %#x, which was already returned", hw.ErrInvalid, b.Remote().Addr)
	}
	*generation = 0
	b.region.blocks.free(b.offset, b.class)
	p.stats.Lent -= b.class.size()
	if p.stats.Waiting > 0 {
		select {
		case p.freed <- struct{}{}:
		default:
		}
	}
	p.mu.Unlock()
	b.region.Release()
	return nil
}

// Stats returns the pool's current usage.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// Close makes Get and TryGet fail with [hw.ErrClosed], waits for a registration in
// progress, and frees the memory. While buffers are on loan it frees nothing and returns
// [hw.ErrBusy]: call it again after the last Put.
//
// Closing the engine instead invalidates the keys of all buffers, and frees each region
// once none of its buffers is on loan.
func (p *Pool) Close() (err error) {
	p.mu.Lock()
	p.markClosed()
	if pending := p.registration; pending != nil {
		p.mu.Unlock()
		<-pending.done
		p.mu.Lock()
	}
	regions, lentBytes := p.regions, p.stats.Lent
	if lentBytes == 0 {
		p.regions, p.stats.Registered = nil, 0
	}
	p.mu.Unlock()
	if lentBytes > 0 {
		return fmt.Errorf("close buffer pool: %w: %d bytes are on loan", hw.ErrBusy, lentBytes)
	}
	for _, r := range regions {
		err = errors.Join(err, r.Close())
	}
	return err
}
