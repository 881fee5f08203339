package pool_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/dpeng/dpeng/engine"
	"github.com/dpeng/dpeng/engine/pool"
	"github.com/dpeng/dpeng/hw"
	"github.com/dpeng/dpeng/internal/memutil"
	"github.com/dpeng/dpeng/internal/testutil/assert"
	"github.com/dpeng/dpeng/internal/testutil/enginetest"
	"github.com/dpeng/dpeng/internal/testutil/hwtest"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

func Example() {
	ctx := context.Background()
	e, _ := engine.Open(engine.Config{})
	defer func() { _ = e.Close(ctx) }()

	buffers, _ := pool.New(e, pool.Config{Limit: 1 << 20})
	b, _ := buffers.Get(ctx, 3000) // b.SGE goes into a request.
	fmt.Printf("%d bytes: %+v\n", len(b.Buf), buffers.Stats())
	_ = buffers.Put(b)
	// Output: 3000 bytes: {Registered:1048576 Lent:4096 Waiting:0}
}

func newPool(t *testing.T, cfg pool.Config) *pool.Pool {
	t.Helper()
	return assert.Must(pool.New(enginetest.Open(t, engine.Config{}), cfg))(t)
}

func classSize(n int) int { return 1 << bits.Len(uint(max(n, 512)-1)) }

// The model is a flag for each 512 bytes of a pool that has one region.
func TestAllocationsMatchBitmapModel(t *testing.T) {
	const limit, unit = 64 << 10, 512
	p := newPool(t, pool.Config{Limit: limit})
	whole := assert.Must(p.TryGet(limit))(t)
	base := whole.Remote().Addr
	assert.OK(t, p.Put(whole))

	rapid.Check(t, func(t *rapid.T) {
		var lent []pool.Buffer
		used := make([]bool, limit/unit)
		units := func(b pool.Buffer) []bool { return used[(b.Remote().Addr-base)/unit:][:classSize(len(b.Buf))/unit] }
		defer func() {
			for _, b := range lent {
				_ = p.Put(b)
			}
		}()
		t.Repeat(map[string]func(*rapid.T){
			"get": func(t *rapid.T) {
				size := rapid.IntRange(0, limit).Draw(t, "size")
				hasFreeBlock := false
				for block := range slices.Chunk(used, classSize(size)/unit) {
					hasFreeBlock = hasFreeBlock || !slices.Contains(block, true)
				}
				b, err := p.TryGet(size)
				if (err == nil) != hasFreeBlock {
					t.Fatalf("TryGet returned %v, and hasFreeBlock is %v", err, hasFreeBlock)
				} else if err != nil {
					return
				}
				lent = append(lent, b)
				if len(b.Buf) != size || cap(b.Buf) != size || size > 0 && memutil.Addr(b.Buf) != b.Remote().Addr || slices.Contains(units(b), true) {
					t.Fatalf("TryGet returned %d bytes at %#x", len(b.Buf), b.Remote().Addr-base)
				}
				copy(units(b), slices.Repeat([]bool{true}, len(used)))
			},
			"put": func(t *rapid.T) {
				if len(lent) > 0 {
					i := rapid.IntRange(0, len(lent)-1).Draw(t, "index")
					clear(units(lent[i]))
					_ = p.Put(lent[i])
					lent = slices.Delete(lent, i, i+1)
				}
			},
		})
	})
	assert.Equal(t, "stats", p.Stats(), pool.Stats{Registered: limit})
}

func TestPoolGrowsToLimit(t *testing.T) {
	hwtest.CheckLeaks(t)
	const limit = 5<<20 + 4096
	p := newPool(t, pool.Config{Limit: limit, MaxBuffer: 4096})
	assert.Equal(t, "at first", p.Stats(), pool.Stats{})
	var lent []pool.Buffer
	for range limit / 4096 {
		lent = append(lent, assert.Must(p.TryGet(4096))(t))
	}
	assert.Error(t, assert.Err(p.TryGet(1)), pool.ErrExhausted, "")
	assert.Equal(t, "when full", p.Stats(), pool.Stats{Registered: limit, Lent: limit})

	assert.Error(t, p.Close(), hw.ErrBusy, "on loan")
	for _, b := range lent {
		b.Buf[0]++ // It is still mapped.
		_ = p.Put(b)
	}
	assert.OK(t, p.Close())
	assert.Error(t, assert.Err(p.TryGet(1)), hw.ErrClosed, "pool")
}

// startGet calls p.Get in a goroutine, and returns once that call waits.
func startGet(ctx context.Context, t *testing.T, p *pool.Pool, size int) <-chan error {
	t.Helper()
	waiterCount, result := p.Stats().Waiting, make(chan error, 1)
	go func() { result <- assert.Err(p.Get(ctx, size)) }()
	assert.WaitUntil(t, "Get to block", func() bool { return p.Stats().Waiting > waiterCount || len(result) > 0 })
	return result
}

func TestGetWaitsInOrderUntilCancelOrClose(t *testing.T) {
	p := newPool(t, pool.Config{Limit: 4096})
	small := assert.Must(p.TryGet(1))(t)
	large := startGet(t.Context(), t, p, 4096)
	assert.Error(t, assert.Err(p.TryGet(1)), pool.ErrExhausted, "") // TryGet must not overtake the waiter.
	assert.OK(t, p.Put(small))
	assert.OK(t, assert.Receive(t, "the large buffer", large))

	ctx, cancel := context.WithCancel(t.Context())
	cancelled, closed := startGet(ctx, t, p, 1), startGet(t.Context(), t, p, 1)
	cancel()
	assert.Error(t, assert.Receive(t, "the cancelled call", cancelled), context.Canceled, "")
	assert.Error(t, p.Close(), hw.ErrBusy, "")
	assert.Error(t, assert.Receive(t, "the last call", closed), hw.ErrClosed, "")
}

func TestInvalidConfigAndSizeAreRejected(t *testing.T) {
	assert.Error(t, assert.Err(pool.New(nil, pool.Config{Limit: -1})), hw.ErrInvalid, "Limit")
	assert.Error(t, assert.Err(pool.New(nil, pool.Config{Limit: 6000, MaxBuffer: 5000})), hw.ErrInvalid, "1 to 4096")
	p := newPool(t, pool.Config{})
	assert.Error(t, assert.Err(p.Get(t.Context(), 4<<20+1)), hw.ErrLimit, "MaxBuffer")
	assert.Error(t, assert.Err(p.Get(t.Context(), -1)), hw.ErrInvalid, "-1")
}

func TestPutRejectsBufferThatIsNotOnLoan(t *testing.T) {
	p := newPool(t, pool.Config{})
	stale := assert.Must(p.TryGet(1024))(t)
	assert.Error(t, newPool(t, pool.Config{}).Put(stale), hw.ErrInvalid, "another pool")
	assert.OK(t, p.Put(pool.Buffer{}))
	assert.OK(t, p.Put(stale))
	assert.Error(t, p.Put(stale), hw.ErrInvalid, "already returned")

	for _, size := range []int{512, 1024, 2048} {
		live := assert.Must(p.TryGet(size))(t)
		assert.Equal(t, "address of the new loan", live.Remote(), stale.Remote())
		assert.Error(t, p.Put(stale), hw.ErrInvalid, "already returned")
		assert.Equal(t, "Lent", p.Stats().Lent, size)
		next := assert.Must(p.TryGet(size))(t)
		assert.Equal(t, "distance between live buffers", next.Remote().Addr-live.Remote().Addr, uint64(size))
		assert.OK(t, errors.Join(p.Put(live), p.Put(next)))
	}
	assert.OK(t, p.Close())
	assert.Error(t, p.Put(stale), hw.ErrInvalid, "already returned")
}

func TestBufferOnLoanOutlivesEngine(t *testing.T) {
	enginetest.ForEachLink(t, func(t *testing.T, device, _ string) {
		for name, lentSize := range map[string]int{"free blocks": 4096, "exhausted": 8192} {
			t.Run(name, func(t *testing.T) {
				hwtest.CheckLeaks(t) // The Put must unmap the region.
				e := enginetest.Open(t, engine.Config{Device: device})
				p := assert.Must(pool.New(e, pool.Config{Limit: 8192}))(t)
				unused := assert.Must(pool.New(e, pool.Config{}))(t)
				b, content := assert.Must(p.TryGet(lentSize))(t), assert.RandomBytes(1, lentSize)
				copy(b.Buf, content)
				enginetest.Close(t, e)

				assert.Equal(t, "the content is unchanged", bytes.Equal(b.Buf, content), true)
				clear(b.Buf)
				assert.Error(t, e.CheckSGE(b.SGE, 0), hw.ErrInvalid, "not registered")
				for _, p := range []*pool.Pool{p, unused} {
					assert.Error(t, assert.Err(p.TryGet(1)), hw.ErrClosed, "")
					assert.Error(t, assert.Err(p.Get(t.Context(), 1)), hw.ErrClosed, "")
				}
				assert.OK(t, p.Put(b))
			})
		}
	})
}

func TestPutAfterEngineCloseFailsAllWaiters(t *testing.T) {
	e := enginetest.Open(t, engine.Config{})
	p := assert.Must(pool.New(e, pool.Config{Limit: 4096}))(t)
	first, second := assert.Must(p.TryGet(1))(t), assert.Must(p.TryGet(1))(t)
	results := []<-chan error{startGet(t.Context(), t, p, 4096), startGet(t.Context(), t, p, 1)}
	enginetest.Close(t, e)
	assert.OK(t, p.Put(first))
	for _, result := range results {
		assert.Error(t, assert.Receive(t, "Get", result), hw.ErrClosed, "")
	}
	assert.OK(t, errors.Join(p.Put(second), p.Close()))
}

func TestEngineCloseRacesWithGetAndPut(t *testing.T) {
	hwtest.CheckLeaks(t)
	e := enginetest.Open(t, engine.Config{})
	p := assert.Must(pool.New(e, pool.Config{Limit: 6 << 20, MaxBuffer: 2 << 20}))(t)
	var workers sync.WaitGroup
	var loanCount atomic.Int64
	for i := range 8 {
		workers.Go(func() {
			for {
				b, err := p.Get(t.Context(), 2<<20>>(i%3))
				if err != nil {
					assert.Error(t, err, hw.ErrClosed, "")
					return
				}
				b.Buf[0] = byte(i)
				runtime.Gosched()
				assert.Equal(t, "first byte", b.Buf[0], byte(i))
				assert.OK(t, p.Put(b))
				loanCount.Add(1)
			}
		})
	}
	assert.WaitUntil(t, "1000 loans", func() bool { return loanCount.Load() >= 1000 })
	enginetest.Close(t, e)
	workers.Wait()
	assert.OK(t, p.Close())
}

// A blockingAllocator blocks each Alloc until it receives that call's error from results.
type blockingAllocator struct {
	pool.Allocator
	results chan error
}

func (a blockingAllocator) Alloc(size int, access hw.Access) (hw.MR, error) {
	if err := <-a.results; err != nil {
		return nil, err
	}
	return a.Allocator.Alloc(size, access)
}

func TestRegistrationBlocksOnlyCallsThatNeedTheRegion(t *testing.T) {
	hwtest.CheckLeaks(t)
	const regionSize = 32 << 20
	allocator := blockingAllocator{enginetest.Open(t, engine.Config{}), make(chan error, 1)}
	p := assert.Must(pool.New(allocator, pool.Config{MaxBuffer: regionSize}))(t)
	allocator.results <- nil
	small := assert.Must(p.TryGet(1))(t)

	failed := startGet(t.Context(), t, p, regionSize)
	allocator.results <- hw.ErrLimit
	assert.Error(t, assert.Receive(t, "the failed Get", failed), hw.ErrLimit, "grow the buffer pool")

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	expired := startGet(ctx, t, p, regionSize)
	assert.OK(t, p.Put(assert.Must(p.TryGet(1))(t)))
	assert.OK(t, p.Put(assert.Must(p.Get(t.Context(), 1))(t)))
	assert.Error(t, assert.Receive(t, "the expired Get", expired), context.DeadlineExceeded, "")
	assert.Error(t, assert.Err(p.TryGet(regionSize)), pool.ErrExhausted, "another goroutine")

	assert.OK(t, p.Put(small))
	time.AfterFunc(10*time.Millisecond, func() { allocator.results <- nil })
	assert.OK(t, p.Close()) // It also frees the region that was being registered.
	assert.Equal(t, "stats", p.Stats(), pool.Stats{})
}

func TestGetMeetsDeadlineDuringLargeRegistration(t *testing.T) {
	const size = 1 << 30
	p := newPool(t, pool.Config{Limit: size, MaxBuffer: size})
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	assert.Error(t, assert.Err(p.Get(ctx, size)), context.DeadlineExceeded, "")
	assert.Equal(t, "stats at the deadline", p.Stats(), pool.Stats{})
	assert.OK(t, p.Put(assert.Must(p.Get(t.Context(), size))(t)))
}

func TestConcurrentTryGetBelowLimitSucceeds(t *testing.T) {
	p := newPool(t, pool.Config{})
	var workers sync.WaitGroup
	for range 8 {
		workers.Go(func() { assert.OK(t, assert.Err(p.TryGet(1<<20))) })
	}
	workers.Wait()
	assert.Equal(t, "stats", p.Stats(), pool.Stats{Registered: 8 << 20, Lent: 8 << 20})
}

func TestGetAndPutDoNotAllocate(t *testing.T) {
	p, ctx := newPool(t, pool.Config{}), t.Context()
	assert.Equal(t, "allocations", testing.AllocsPerRun(100, func() {
		b, _ := p.Get(ctx, 4096)
		_ = p.Put(b)
	}), 0)
}
